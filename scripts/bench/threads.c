/* threads ADDRESS THREADS ROWS SECONDS FILE [OPTIONS]: search threads that each wait for one request at a time.
 *
 * FILE has some positions, each as uint8 planes and then the first float of the network's last output, against which
 * every answer is checked. With OPTIONS, which are a request's JSON, every position is made unique, so that a cache
 * never has it, and answers are only checked to be finite. It prints positions a second.
 */
#include <math.h>
#include <time.h>

#include "clpool.h"

enum { POSITIONS = 8 };
static const double WARM_UP_SECONDS = 0.2, TOLERANCE = 0.02;

static clpool_client client;
static const char *options;
static uint8_t *positions;
static uint32_t rows;
static double start, end;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void fail(const char *message) {
    fprintf(stderr, "%s\n", message);
    exit(1);
}

static const uint8_t *position(uint64_t number, size_t size) {
    return positions + number % POSITIONS * (size + sizeof(float));
}

static void *search(void *index) {
    const clpool_network *network = clpool_find(&client, NULL);
    size_t size = network->inputs[0].elements, count = 0;
    uint8_t *planes = malloc(rows * size);
    clpool_input input = {planes, CLPOOL_UINT8};
    clpool_request request = {.network = network, .rows = rows, .inputs = &input, .options = options};
    double time = 0;
    for (uint64_t serial = (uint64_t)(size_t)index << 32 | (size_t)index; time < end; serial++) {
        clpool_reply reply;
        for (uint32_t row = 0; row < rows && (rows == 1 || !time); row++) /* a batch is encoded only once */
            memcpy(planes + row * size, position(row + (rows == 1) * serial, size), size);
        for (int bit = 0; options && bit < 64; bit++) planes[bit] = serial >> bit & 1;
        if (clpool_forward(&client, &request, &reply)) fail(clpool_error(&client));
        const float *found = clpool_output(&reply, network->output_count - 1);
        for (uint32_t row = 0; row < rows; row++, found += network->outputs[network->output_count - 1].elements) {
            float expected;
            memcpy(&expected, position(row + (rows == 1) * serial, size) + size, sizeof expected);
            if (!(fabs(*found - expected) < (options ? INFINITY : TOLERANCE))) fail("an answer is wrong");
        }
        time = now();
        count += rows * (time > start && time < end);
    }
    free(planes);
    return (void *)count;
}

int main(int argc, char **argv) {
    if (argc < 6) fail("usage: threads ADDRESS THREADS ROWS SECONDS FILE [OPTIONS]");
    if (clpool_connect(&client, argv[1], NULL)) fail(clpool_error(&client));
    size_t threads = (size_t)atoi(argv[2]), total = 0;
    size_t size = clpool_find(&client, NULL)->inputs[0].elements + sizeof(float);
    FILE *file = fopen(argv[5], "rb");
    positions = malloc(POSITIONS * size);
    if (!file || fread(positions, size, POSITIONS, file) != POSITIONS) fail("cannot read the positions");
    options = argv[6];
    rows = (uint32_t)atoi(argv[3]);
    start = now() + WARM_UP_SECONDS;
    end = start + atof(argv[4]);

    pthread_t ids[threads];
    for (size_t i = 0; i < threads; i++) pthread_create(&ids[i], NULL, search, (void *)i);
    for (size_t i = 0; i < threads; i++) {
        void *count;
        pthread_join(ids[i], &count);
        total += (size_t)count;
    }
    printf("%.0f\n", total / (end - start));
    clpool_close(&client);
}
