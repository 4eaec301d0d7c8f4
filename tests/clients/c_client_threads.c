/* Driven by test_c_client.py, against y = 2x. Every thread checks that it gets its own rows, by every kind of call. */
#include <assert.h>
#include <sys/wait.h>

#include "clpool.h"

enum { THREADS = 12, ROUNDS = 30, WIDTH = 4, LARGE = 20000 };

static const char *address;
static clpool_client shared;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static double sum_received;

static clpool_request numbered(clpool_client *client, clpool_input *input, float *x, uint32_t rows, float number) {
    for (size_t i = 0; i < rows * WIDTH; i++) x[i] = number;
    *input = (clpool_input){x, CLPOOL_FLOAT32};
    return (clpool_request){.network = clpool_find(client, NULL), .rows = rows, .inputs = input};
}

static void forward(clpool_client *client, uint32_t rows, float number) {
    float *x = malloc(rows * WIDTH * sizeof *x);
    clpool_input input;
    clpool_reply reply;
    clpool_request request = numbered(client, &input, x, rows, number);
    assert(clpool_forward(client, &request, &reply) == CLPOOL_OK);
    const float *y = clpool_output(&reply, 0);
    for (size_t i = 0; i < rows * WIDTH; i++) assert(y[i] == 2 * number);
    request.options = "{\"symmetry\": 1}";
    if (rows == 3) assert(clpool_forward(client, &request, &reply) && strstr(clpool_error(client), "no symmetries"));
    free(x);
}

static void send_number(clpool_client *client, uint32_t rows, float number) {
    float *x = malloc(rows * WIDTH * sizeof *x);
    clpool_input input;
    uint64_t id;
    clpool_request request = numbered(client, &input, x, rows, number);
    assert(clpool_send(client, &request, &id) == CLPOOL_OK);
    free(x);
}

static uint32_t rows_in(int round) { return round == 7 ? LARGE : (uint32_t)(1 + round % 3); }

static void *forward_shared(void *index) {
    for (int round = 0; round < ROUNDS; round++)
        forward(&shared, rows_in(round), (float)((size_t)index * 100 + (size_t)round));
    return NULL;
}

/* Each client leaves a request behind, which must not trouble the others. */
static void *forward_alone(void *index) {
    for (int round = 0; round < 3; round++) {
        clpool_client own;
        assert(clpool_connect(&own, address, NULL) == CLPOOL_OK);
        send_number(&own, 2, -1);
        forward(&own, 1, (float)(size_t)index);
        send_number(&own, 2, -1);
        clpool_close(&own);
    }
    return NULL;
}

static void *send_all(void *unused) {
    for (int round = 0; round < ROUNDS; round++) send_number(&shared, rows_in(round), (float)round);
    return unused;
}

static void *receive_all(void *unused) {
    for (int round = 0; round < ROUNDS; round++) {
        clpool_reply reply;
        assert(clpool_receive(&shared, &reply) == CLPOOL_OK);
        pthread_mutex_lock(&lock);
        sum_received += (double)*(const float *)clpool_output(&reply, 0);
        pthread_mutex_unlock(&lock);
    }
    return unused;
}

int main(int argc, char **argv) {
    void *(*jobs[])(void *) = {receive_all, send_all, forward_shared, forward_alone};
    pthread_t threads[THREADS];
    int status;
    assert(argc == 2 && clpool_connect(&shared, address = argv[1], NULL) == CLPOOL_OK);
    assert(clpool_wait_ready(&shared) == CLPOOL_OK);
    for (size_t i = 0; i < THREADS; i++) assert(!pthread_create(&threads[i], NULL, jobs[i % 4], (void *)i));
    for (size_t i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    assert(sum_received == THREADS / 4 * ROUNDS * (ROUNDS - 1));
    puts(shared.session_->allocator.arena ? "shared memory" : "socket");
    fflush(stdout);

    /* Two forks and their parent all go on with the client, from several threads, and each gets its own rows. */
    clpool_reply reply;
    size_t process = 0;
    send_number(&shared, 1, 7);
    for (size_t i = 1; i <= 2 && !process; i++) process = fork() ? 0 : i;
    for (size_t i = 0; i < 3; i++) assert(!pthread_create(&threads[i], NULL, forward_shared, (void *)(3 * process + i)));
    for (size_t i = 0; i < 3; i++) pthread_join(threads[i], NULL);
    if (process) {
        assert(clpool_receive(&shared, &reply) == CLPOOL_CLOSED && strstr(clpool_error(&shared), "before the fork"));
        send_number(&shared, 1, 8);
    }
    assert(clpool_receive(&shared, &reply) == CLPOOL_OK);
    assert(*(const float *)clpool_output(&reply, 0) == (process ? 16 : 14));
    if (process) {
        clpool_close(&shared);
        _exit(0);
    }
    for (int i = 0; i < 2; i++) assert(wait(&status) > 0 && status == 0);
    forward(&shared, 1, 5);
    clpool_close(&shared);
    return 0;
}
