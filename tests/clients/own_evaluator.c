/* Driven by test_own_evaluator.py: `own_evaluator MODEL COMMAND...`, for y = relu(x) with two free board axes.
 * It prints its server's address, and stops the server when it is sent a line. */
#include <assert.h>

#include "clpool.h"

enum { ROWS = 1024, POSITION = 112 * 8 * 8 };

static float x[ROWS * POSITION];

static void check_failures_to_start(void) {
    const char *missing[] = {"/no/such/program", NULL}, *failing[] = {"false", NULL};
    const char *silent[] = {"sh", "-c", "exec sleep 100", NULL};
    clpool_server server;
    assert(clpool_start_server(&server, &(clpool_server_options){.command = missing}) == CLPOOL_CLOSED);
    assert(strstr(server.error, "/no/such/program"));
    assert(clpool_start_server(&server, &(clpool_server_options){.command = failing}) == CLPOOL_CLOSED);
    clpool_server_options impatient = {.command = silent, .timeout = 0.05};
    assert(clpool_start_server(&server, &impatient) == CLPOOL_DEADLINE_EXCEEDED);
    clpool_stop_server(&server);
}

static void check_refusals(clpool_client *client, const char *path) {
    const clpool_network *network;
    assert(clpool_add(client, &(clpool_source){.path = "/no/such/file"}, &network) == CLPOOL_BAD_NETWORK && !network);
    assert(clpool_add(client, &(clpool_source){.data = "junk", .size = 4}, &network) == CLPOOL_BAD_NETWORK);
    assert(clpool_add(client, &(clpool_source){.path = path, .options = "9"}, &network) == CLPOOL_BAD_REQUEST);
    assert(clpool_add(client, &(clpool_source){.path = path, .options = " { } "}, &network) == CLPOOL_BAD_NETWORK);
    assert(strstr(clpool_error(client), "board"));
}

int main(int argc, char **argv) {
    const char *arguments[] = {"-d", "numpy", NULL}, *odd_name = "\"a\\b\"\t\x01\xc3\xa9";
    clpool_server_options options = {.command = (const char *const *)argv + 2, .arguments = arguments};
    clpool_server server;
    clpool_client client;
    clpool_details details;
    clpool_reply reply;
    const clpool_network *chess, *again, *named;
    check_failures_to_start();
    assert(argc > 2 && clpool_start_server(&server, &options) == CLPOOL_OK);
    assert(clpool_connect(&client, server.address, NULL) == CLPOOL_OK && !clpool_find(&client, NULL));
    check_refusals(&client, argv[1]);

    clpool_source source = {.path = argv[1], .options = "{\"board\": 8}"};
    assert(clpool_add(&client, &source, &chess) == CLPOOL_OK && clpool_find(&client, NULL) == chess);
    assert(clpool_add(&client, &source, &again) == CLPOOL_OK && again == chess);
    source = (clpool_source){.path = argv[1], .name = "named", .options = "{\"shapes\": {\"x\": [112, 2, 3]}}"};
    assert(clpool_add(&client, &source, &named) == CLPOOL_OK && clpool_find(&client, source.name) == named);
    assert(named->inputs[0].rank == 3 && named->inputs[0].shape[2] == 3 && !clpool_find(&client, NULL));
    assert(clpool_describe(&client, chess, &details) == CLPOOL_OK && !strcmp(details.digest, chess->name));
    assert(!strcmp(details.precision, "fp32") && details.batch_size >= 1 && !clpool_metadata(&details, "absent"));
    clpool_free_details(&details);

    for (size_t i = 0; i < ROWS * POSITION; i++) x[i] = (float)(i % 1001) - 0.5f;
    clpool_input input = {x, CLPOOL_FLOAT32};
    assert(clpool_find_input(chess, "x") == 0 && clpool_find_output(chess, "x") == CLPOOL_NOT_FOUND);
    assert(!clpool_forward(&client, &(clpool_request){.network = chess, .rows = ROWS, .inputs = &input}, &reply));
    const float *y = clpool_output(&reply, clpool_find_output(chess, odd_name));
    for (size_t i = 0; i < ROWS * POSITION; i++) assert(y[i] == (x[i] > 0 ? x[i] : 0));
    assert(!clpool_output(&reply, CLPOOL_NOT_FOUND));

    puts(server.address);
    fflush(stdout);
    getchar();
    clpool_close(&client);
    clpool_stop_server(&server);
    return 0;
}
