/* Driven by test_c_client.py, against a sum. The server stalls from the line on standard input until "timed out". */
#include <assert.h>

#include "clpool.h"

enum { WIDTH = 1 << 14, MOST_ROWS = 256 }; /* 16 MB, which no socket's buffer holds */

static clpool_client client;
static float zeros[MOST_ROWS * WIDTH];

static clpool_request request_of(clpool_input *input, uint32_t rows, double timeout) {
    return (clpool_request){.network = clpool_find(&client, NULL), .rows = rows, .inputs = input, .timeout = timeout};
}

/* It has no timeout, and so it is the one that reads for the others. */
static void *wait_it_out(void *unused) {
    static float x[WIDTH] = {1, 2};
    clpool_input input = {x, CLPOOL_FLOAT32};
    clpool_request request = request_of(&input, 1, 0);
    clpool_reply reply;
    assert(clpool_forward(&client, &request, &reply) == CLPOOL_OK && *(const float *)clpool_output(&reply, 0) == 3);
    return unused;
}

static void time_out(uint32_t rows) {
    clpool_input input = {zeros, CLPOOL_FLOAT32};
    clpool_request request = request_of(&input, rows, 0.05);
    clpool_reply reply;
    uint64_t id;
    assert(clpool_forward(&client, &request, &reply) == CLPOOL_DEADLINE_EXCEEDED && !clpool_output(&reply, 0));
    assert(clpool_send(&client, &request, &id) == CLPOOL_OK);
    assert(clpool_receive(&client, &reply) == CLPOOL_DEADLINE_EXCEEDED && reply.id == id);
}

int main(int argc, char **argv) {
    clpool_client late;
    pthread_t patient;
    setvbuf(stdout, NULL, _IONBF, 0);
    assert(argc == 2 && clpool_connect(&client, argv[1], NULL) == CLPOOL_OK);
    puts("connected");

    getchar();
    assert(clpool_connect_within(&late, argv[1], NULL, 0.05) == CLPOOL_DEADLINE_EXCEEDED);
    clpool_close(&late);
    time_out(1);
    assert(!pthread_create(&patient, NULL, wait_it_out, NULL));
    time_out(1);
    time_out(MOST_ROWS);
    time_out(1);
    puts("timed out");

    pthread_join(patient, NULL);
    wait_it_out(NULL);
    clpool_close(&client);
    puts("served");
    return 0;
}
