/* Control interface of the mlx5 model. docs/testing-rdma.md lists the commands. */
#ifndef MLX5_MODEL_CONTROL_H
#define MLX5_MODEL_CONTROL_H

#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define MLX5_MODEL_SOCKET "MLX5_MODEL_SOCKET"
#define MLX5_MODEL_FILE_SIZE (8 << 20) /* spans every offset that libmlx5 maps */

/* A request is this header followed by the text of control commands, or by a uverbs command. The
 * response to control commands is text. The response to a uverbs command is an errno value
 * followed by the command's output. */
typedef struct {
    int32_t device_fd; /* the caller's file of UAR pages; -1 for control commands */
    int32_t event_fd;  /* the caller's new pipe, in a command that opens an event queue */
} mlx5_model_request_t;

/* Returns -1 unless this process runs on the model. */
static inline int mlx5_model_connect(void)
{
    const char *path = getenv(MLX5_MODEL_SOCKET);
    struct sockaddr_un address = {AF_UNIX, ""};

    if (!path)
        return -1;
    snprintf(address.sun_path, sizeof(address.sun_path), "%s", path);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (fd >= 0 && connect(fd, (struct sockaddr *)&address, sizeof(address)) != 0) {
        close(fd);
        return -1;
    }
    return fd;
}

/* Returns the response, valid until this thread's next call, or nullptr if this process does not
 * run on the model. */
static inline const char *mlx5_model_control(const char *commands_text)
{
    static thread_local char response[512];
    struct {
        mlx5_model_request_t header;
        char text[248];
    } request = {{-1, -1}, ""};

    int fd = mlx5_model_connect();
    if (fd < 0)
        return nullptr;
    snprintf(request.text, sizeof(request.text), "%s", commands_text);
    send(fd, &request, sizeof(request), MSG_NOSIGNAL);
    ssize_t length = TEMP_FAILURE_RETRY(recv(fd, response, sizeof(response), 0));
    close(fd);
    return length > 0 ? response : nullptr;
}

#endif
