/* Driven by test_c_client.py, against a sum. No batch ends until it has printed "cancelled". */
#include <assert.h>

#include "clpool.h"

enum { WIDTH = 1 << 14, ROW_BYTES = 4 * WIDTH + 4, MOST_REQUESTS = 1000 };

static clpool_client client;
static clpool_input input;

static clpool_request request_of(uint32_t rows) {
    return (clpool_request){.network = clpool_find(&client, NULL), .rows = rows, .inputs = &input};
}

/* Fills the window with requests of so many rows, and cancels them all. */
static void send_and_cancel(uint32_t rows) {
    static uint64_t ids[MOST_REQUESTS];
    clpool_request request = request_of(rows);
    clpool_reply reply;
    uint64_t unanswered = 0;
    uint32_t count = client.max_bytes / ROW_BYTES / rows;
    assert(count && count <= MOST_REQUESTS && count * rows <= client.max_rows);
    for (uint32_t i = 0; i < count; i++) assert(clpool_send(&client, &request, &ids[i]) == CLPOOL_OK);
    for (uint32_t i = 0; i < count; i++) {
        assert(clpool_cancel(&client, ids[i]) == CLPOOL_OK);
        unanswered += ids[i];
    }
    for (uint32_t i = 0; i < count; i++) {
        assert(clpool_receive(&client, &reply) == CLPOOL_BAD_REQUEST && strstr(clpool_error(&client), "cancelled"));
        unanswered -= reply.id;
    }
    assert(!unanswered);
}

int main(int argc, char **argv) {
    clpool_reply reply;
    assert(argc == 2 && clpool_connect(&client, argv[1], NULL) == CLPOOL_OK);
    float *x = calloc(client.max_bytes, 1);
    input = (clpool_input){x, CLPOOL_FLOAT32};
    setvbuf(stdout, NULL, _IONBF, 0);
    for (uint32_t rows = 1; rows * ROW_BYTES <= client.max_bytes; rows = 3 * rows + 2) send_and_cancel(rows);
    puts("cancelled");

    clpool_request request = request_of(1);
    for (; getchar() != EOF; x[0]++) {
        assert(clpool_forward(&client, &request, &reply) == CLPOOL_OK);
        assert(*(const float *)clpool_output(&reply, 0) == x[0]);
        puts("served");
    }
    clpool_close(&client);
    free(x);
    return 0;
}
