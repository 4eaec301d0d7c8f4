/* A client of `clpool serve` for C99 and C++, on little-endian Linux, macOS and Windows. MIT licence.
 *
 * Include it anywhere; there is nothing to link. In strict ISO mode, define _POSIX_C_SOURCE as 200809L first.
 * On Windows, include it before windows.h, and with MinGW link with -lws2_32.
 *
 * Calls block. Any number of threads may share a client. Each may also have its own, which costs the server more.
 * Only clpool_connect and clpool_close must not overlap with other calls on the same client.
 * Every function that returns an int returns a clpool_status, and clpool_error gives the message.
 *
 * On Linux and Windows, requests to a "unix:" address go through shared memory if the server offers it.
 * There is no TLS, and no reconnection: after CLPOOL_CLOSED, call clpool_close and clpool_connect again.
 * A forked child may go on using a client. Its first call opens a connection of its own.
 */
#ifndef CLPOOL_H
#define CLPOOL_H

#include <errno.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef _WIN32
#if defined(__cplusplus) && !defined(NOMINMAX)
#define NOMINMAX /* or Windows' macros would break std::min and std::max */
#endif
#include <winsock2.h>
#include <ws2tcpip.h>
#ifdef _MSC_VER
#pragma comment(lib, "ws2_32")
#endif
#else
#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#endif
#ifdef __linux__
#include <semaphore.h>
#endif

#include "interface.h"

/* The rest is the implementation. Names that end in an underscore may change. docs/protocol.md has the formats.
 * A function that returns text returns why it failed, or NULL. A deadline is a time of clpool_now_, or 0 for none. */

#include "buffers.h"

#ifdef _WIN32
#include "system_windows.h"
#else
#include "system_posix.h"
#endif

#include "sockets.h"

#include "greeting.h"

#include "json.h"

#include "infer.h"

#include "arenas.h"

#include "channel.h"

#include "frames.h"

#include "calls.h"

#include "client.h"

#include "requests.h"

#include "networks.h"

#ifdef _WIN32
#include "spawn_windows.h"
#else
#include "spawn_posix.h"
#endif

#include "server.h"

#endif
