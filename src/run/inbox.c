#include "run/inbox.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void wp_inbox_post(wp_inbox *inbox, wp_level level, const char *format, ...) {
    char letter[2 * sizeof(wp_error)] = {(char)('0' + level)};
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(letter + 1, sizeof letter - 1, format, arguments);
    va_end(arguments);
    pthread_mutex_lock(&inbox->mutex);
    wp_buffer_add(&inbox->letters, letter, strlen(letter) + 1);
    inbox->waiting = true;
    pthread_mutex_unlock(&inbox->mutex);
}

void wp_inbox_deliver(wp_inbox *inbox, void (*reader)(void *, wp_level, const char *),
                      void *context) {
    if (!inbox->waiting) {
        return;
    }
    pthread_mutex_lock(&inbox->mutex);
    wp_buffer letters = inbox->letters;
    inbox->letters = (wp_buffer){0};
    inbox->waiting = false;
    pthread_mutex_unlock(&inbox->mutex);
    for (size_t at = 0; reader && at < letters.size; at += strlen(letters.data + at) + 1) {
        reader(context, (wp_level)(letters.data[at] - '0'), letters.data + at + 1);
    }
    if (reader && letters.failed) {
        reader(context, WP_WARNING, "Out of memory: some messages were lost.");
    }
    wp_buffer_free(&letters);
}
