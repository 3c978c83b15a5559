/* Messages from any thread, held until the caller's thread can hand them to the user. */
#ifndef WP_RUN_INBOX_H
#define WP_RUN_INBOX_H

#include "base/buffer.h"

#include <pthread.h>
#include <stdatomic.h>

/* Starts as {.mutex = PTHREAD_MUTEX_INITIALIZER}. */
typedef struct wp_inbox {
    pthread_mutex_t mutex;
    atomic_bool waiting;
    wp_buffer letters; /* each is a level byte, text and a NUL */
} wp_inbox;

void wp_inbox_post(wp_inbox *inbox, wp_level level, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Empties the inbox. `reader` may be NULL. */
void wp_inbox_deliver(wp_inbox *inbox, void (*reader)(void *, wp_level, const char *),
                      void *context);

#endif
