/* Driven by test_c_client.py, against y = 2x and its total. A line on standard input starts each step. */
#include <assert.h>

#include "clpool.h"

static void done(const char *step) {
    puts(step);
    fflush(stdout);
}

int main(int argc, char **argv) {
    clpool_client client;
    clpool_reply reply;
    uint64_t id;
    assert(argc == 2);
    assert(clpool_connect(&client, "tcp://nowhere", NULL) == CLPOOL_BAD_REQUEST);
    clpool_close(&client);
    assert(clpool_connect(&client, argv[1], NULL) == CLPOOL_OK);
    assert(!clpool_find(&client, "other"));

    float x[] = {1, 2, 3, 4};
    uint8_t only_total[] = {0, 1};
    clpool_input input = {x, CLPOOL_FLOAT32};
    clpool_request request = {.network = clpool_find(&client, NULL), .rows = 1, .inputs = &input, .wanted = only_total};
    assert(request.network->inputs[0].shape[0] == 4 && request.network->outputs[1].rank == 0);

    getchar();
    request.options = "{\"symmetry\": 1}";
    assert(clpool_forward(&client, &request, &reply) == CLPOOL_BAD_REQUEST && strstr(client.error, "no symmetries"));
    request.options = NULL;
    input.type = CLPOOL_INT32;
    assert(clpool_forward(&client, &request, &reply) == CLPOOL_BAD_REQUEST);
    input.type = CLPOOL_FLOAT32;
    request.rows = 1u << 31;
    assert(clpool_forward(&client, &request, &reply) == CLPOOL_BAD_REQUEST);
    request.rows = 1;
    assert(clpool_forward(&client, &request, &reply) == CLPOOL_OK && reply.version == 1);
    assert(!clpool_output(&reply, 0) && *(const float *)clpool_output(&reply, 1) == 20 && !clpool_output(&reply, 2));
    done("served");

    getchar();
    assert(clpool_send(&client, &request, &id) == CLPOOL_OK && clpool_cancel(&client, id) == CLPOOL_OK);
    assert(clpool_receive(&client, &reply) == CLPOOL_BAD_REQUEST && reply.id == id);
    request.timeout = 0.01;
    assert(clpool_forward(&client, &request, &reply) == CLPOOL_DEADLINE_EXCEEDED);
    done("frozen");

    getchar();
    assert(clpool_forward(&client, &request, &reply) == CLPOOL_CLOSED && reply.id == 0);
    clpool_close(&client);
    done("gone");
    return 0;
}
