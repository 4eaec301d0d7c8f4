/* A client that says hello only once the server has hung up. It prints what it is told. */
#include <poll.h>
#include <sys/socket.h>

static ssize_t send_late(int to, const void *data, size_t size, int flags) {
    struct pollfd hang_up = {to, 0, 0};
    poll(&hang_up, 1, 60000);
    return send(to, data, size, flags);
}

#define send send_late
#include "clpool.h"

int main(int count, char **arguments) {
    clpool_client client;
    int status = clpool_connect(&client, arguments[count - 1], NULL);
    puts(client.error);
    clpool_close(&client);
    return status != CLPOOL_FULL;
}
