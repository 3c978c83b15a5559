#include "support/memory.h"

#include <errno.h>
#include <jansson.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>

static bool (*_Atomic current_rule)(long number);
static atomic_long requests;
static atomic_long held;

void memory_set_rule(bool (*refuses)(long number)) {
    requests = 0;
    current_rule = refuses;
}

long memory_held(void) {
    return held;
}

static bool grant(void) {
    bool (*refuses)(long) = current_rule;
    if (refuses && refuses(requests++)) {
        errno = ENOMEM;
        return false;
    }
    return true;
}

static void *hold(void *memory) {
    held += memory != NULL;
    return memory;
}

/* Declares real_NAME, and begins the function that the linker puts in NAME's place. */
#define WRAP(type, name, ...)                                                                      \
    type real_##name(__VA_ARGS__) __asm__("__real_" #name);                                        \
    type wrap_##name(__VA_ARGS__) __asm__("__wrap_" #name);                                        \
    type wrap_##name(__VA_ARGS__)

WRAP(void *, malloc, size_t size) {
    return grant() ? hold(real_malloc(size)) : NULL;
}

WRAP(void *, calloc, size_t count, size_t size) {
    return grant() ? hold(real_calloc(count, size)) : NULL;
}

WRAP(void *, aligned_alloc, size_t alignment, size_t size) {
    return grant() ? hold(real_aligned_alloc(alignment, size)) : NULL;
}

WRAP(void *, realloc, void *old, size_t size) {
    void *memory = grant() ? real_realloc(old, size) : NULL;
    return old ? memory : hold(memory);
}

WRAP(char *, strdup, const char *text) {
    return grant() ? hold(real_strdup(text)) : NULL;
}

WRAP(char *, strndup, const char *text, size_t size) {
    return grant() ? hold(real_strndup(text, size)) : NULL;
}

WRAP(void, free, void *memory) {
    held -= memory != NULL;
    real_free(memory);
}

WRAP(void *, mmap, void *address, size_t size, int protection, int flags, int fd, off_t offset) {
    void *memory = grant() ? real_mmap(address, size, protection, flags, fd, offset) : MAP_FAILED;
    held += memory != MAP_FAILED;
    return memory;
}

WRAP(int, munmap, void *address, size_t size) {
    held--;
    return real_munmap(address, size);
}

WRAP(int, pthread_create, pthread_t *thread, const pthread_attr_t *attributes,
     void *(*start)(void *), void *argument) {
    int result = grant() ? real_pthread_create(thread, attributes, start, argument) : EAGAIN;
    held += result == 0;
    return result;
}

WRAP(int, pthread_join, pthread_t thread, void **result) {
    held--;
    return real_pthread_join(thread, result);
}

/* Jansson is a shared library, out of the linker's reach. */
__attribute__((constructor)) static void include_jansson(void) {
    json_set_alloc_funcs(wrap_malloc, wrap_free);
}
