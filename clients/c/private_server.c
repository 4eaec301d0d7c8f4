/* An engine that owns its evaluator: it starts a server, gives it a network, and evaluates an empty position.
 *
 *     private_server FILE OUTPUT [OPTIONS [COMMAND...]]
 *     private_server kata.bin.gz value '{"board": 9, "outputs": ["policy", "value"]}'
 */
#include "clpool.h"

static int describe(clpool_client *client, const clpool_network *network) {
    clpool_details details;
    int status = clpool_describe(client, network, &details);
    if (!status) {
        const char *format = clpool_metadata(&details, "format");
        printf("format: %s\ndigest: %s\n", format ? format : "unknown", details.digest);
        printf("device: %s\nprecision: %s\nbatch size: %u\n", details.device, details.precision, details.batch_size);
    }
    clpool_free_details(&details);
    return status;
}

static int evaluate(clpool_client *client, const clpool_network *network, const char *output) {
    static const uint8_t zeros[1 << 16] = {0};
    clpool_input inputs[8];
    clpool_request request = {0};
    clpool_reply reply;
    uint32_t index = clpool_find_output(network, output);
    int fits = network->input_count <= 8 && index != CLPOOL_NOT_FOUND && network->outputs[index].type == CLPOOL_FLOAT32;
    for (uint32_t i = 0; fits && i < network->input_count; i++) {
        fits = network->inputs[i].type == CLPOOL_FLOAT32 && network->inputs[i].elements <= sizeof zeros;
        inputs[i].data = zeros;
        inputs[i].type = CLPOOL_UINT8;
    }
    if (!fits) {
        printf("this example needs small float32 inputs, and a float32 output named %s\n", output);
        return CLPOOL_OK;
    }
    request.network = network;
    request.rows = 1;
    request.inputs = inputs;
    int status = clpool_forward(client, &request, &reply);
    if (status) return status;
    printf("%s:", output);
    for (size_t i = 0; i < network->outputs[index].elements; i++)
        printf(" %g", ((const float *)clpool_output(&reply, index))[i]);
    printf("\n");
    return CLPOOL_OK;
}

int main(int argc, char **argv) {
    clpool_server_options options = {0};
    clpool_source source = {0};
    clpool_server server;
    clpool_client client;
    const clpool_network *network;
    if (argc < 3) {
        fprintf(stderr, "usage: %s FILE OUTPUT [OPTIONS [COMMAND...]]\n", argv[0]);
        return 2;
    }
    source.path = argv[1];
    if (argc > 3) source.options = argv[3];
    if (argc > 4) options.command = (const char *const *)argv + 4;
    if (clpool_start_server(&server, &options)) {
        fprintf(stderr, "%s\n", server.error);
        return 1;
    }
    int failed = clpool_connect(&client, server.address, "") || clpool_add(&client, &source, &network) ||
                 clpool_wait_ready(&client) || describe(&client, network) || evaluate(&client, network, argv[2]);
    if (failed) fprintf(stderr, "%s\n", clpool_error(&client));
    clpool_close(&client);
    clpool_stop_server(&server);
    return failed;
}
