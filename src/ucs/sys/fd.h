/* The library's descriptors across fork and exit.
 *
 * A forked child must not hold them, or a peer would never see its parent die. So each one is
 * created close-on-exec, passed to ucs_fd_own, and closed with ucs_fd_close. */
#pragma once

#include <ucs/sys/base.h>

/* Registers `fd`, the result of a system call, and returns it; or returns -1 with errno set. */
int ucs_fd_own(int fd);

/* Ignores -1. */
void ucs_fd_close(int fd);

/* Undoes ucs_fd_own, just before another library closes the descriptor. */
void ucs_fd_disown(int fd);

/* exit() will send the nonzero `byte` on `fd`, so that the peer can tell an exit from a crash. */
void ucs_fd_set_disconnect_byte(int fd, uint8_t byte);

/* Calls `visit` for each owned descriptor, with no lock held. */
void ucs_fd_for_each(void (*visit)(int fd, uint8_t disconnect_byte, void *arg), void *arg);

/* Changes in a forked child. An object created under another value is the parent's. */
unsigned ucs_get_fork_generation(void);
