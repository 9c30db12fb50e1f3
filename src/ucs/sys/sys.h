/* Properties of this process and host, and small system utilities. */
#pragma once

#include <ucs/sys/base.h>

#include <stdio.h>

const char *ucs_get_host_name(void);
size_t ucs_get_page_size(void);

/* Bytes of memory that this process may use: the host's, or its cgroup's limit if that is lower. */
size_t ucs_get_memory_size(void);

/* Returns the lowest memory limit, in bytes, of the v1 and v2 cgroups that the file
 * `membership_path` lists and of their ancestors, or SIZE_MAX if none has a limit. */
size_t ucs_read_cgroup_memory_limit(const char *membership_path, const char *mount_point);

/* Unmaps each file whose path starts with `path_prefix` and to which no descriptor refers. */
void ucs_unmap_closed_files(const char *path_prefix);

/* Returns a cryptographically random nonzero value. */
uint64_t ucs_random(void);

/* Detects accidental corruption, not forgery. */
uint32_t ucs_checksum(const void *data, size_t length);

/* Replaces control characters, so that text from outside stays on one line. */
void ucs_make_printable(char *text);

/* Opens "stdout", "stderr" or a path, in which %p is the process id and %h the host name. */
FILE *ucs_output_open(const char *pattern, const char *mode);
void ucs_output_close(FILE *stream);
