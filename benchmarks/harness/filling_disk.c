/* Makes one folder's disk look full from a chosen call on. filling_disk.py preloads and controls it. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define REAL(function) ((typeof(&function))dlsym(RTLD_NEXT, #function))

char filling_folder[PATH_MAX];
atomic_long filling_calls; /* Those so far that needed space in the folder. */
atomic_long filling_limit; /* Every call after this many fails. */

static int is_refused(const char *path) {
    size_t length = strlen(filling_folder);
    if (length == 0 || strncmp(path, filling_folder, length) != 0 || ++filling_calls <= filling_limit) {
        return 0;
    }
    errno = ENOSPC;
    return 1;
}

static int is_descriptor_refused(int descriptor) {
    char link[32];
    char path[PATH_MAX] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path, sizeof path - 1) > 0 && is_refused(path);
}

ssize_t write(int descriptor, const void *data, size_t size) {
    return is_descriptor_refused(descriptor) ? -1 : REAL(write)(descriptor, data, size);
}

ssize_t pwrite64(int descriptor, const void *data, size_t size, off64_t offset) {
    return is_descriptor_refused(descriptor) ? -1 : REAL(pwrite64)(descriptor, data, size, offset);
}

int fsync(int descriptor) {
    return is_descriptor_refused(descriptor) ? -1 : REAL(fsync)(descriptor);
}

int fdatasync(int descriptor) {
    return is_descriptor_refused(descriptor) ? -1 : REAL(fdatasync)(descriptor);
}

int mkdir(const char *path, mode_t mode) {
    return access(path, F_OK) != 0 && is_refused(path) ? -1 : REAL(mkdir)(path, mode);
}

int open64(const char *path, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    mode_t mode = va_arg(arguments, mode_t);
    va_end(arguments);
    int is_new_file = (flags & O_TMPFILE) == O_TMPFILE || ((flags & O_CREAT) && access(path, F_OK) != 0);
    return is_new_file && is_refused(path) ? -1 : REAL(open64)(path, flags, mode);
}
