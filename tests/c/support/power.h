/* A power-cut simulator. It records every change that the library makes under one folder, and then
 * rebuilds the folder as a cut after each change could have left it.
 *
 * It grants only what POSIX does. A file's bytes and size are safe once the file is synced. A name
 * that was made, linked, renamed or removed is safe once its folder is synced. Any other change may
 * be lost, whatever became of those before and after it, and a write may be torn in two. A rename
 * happens whole or not at all. */
#ifndef WP_TESTS_POWER_H
#define WP_TESTS_POWER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Creates `folder` and forgets any earlier recording. */
void power_record(const char *folder);
/* Notes that the library has acknowledged something. Numbers must rise. */
void power_acknowledge(int64_t number);
void power_stop(void);

size_t power_sync_count(void);
/* What a sync was called on. */
const char *power_sync_path(size_t sync);

/* Rebuilds the folder with nothing lost. */
void power_rebuild(const char *folder);

typedef struct power_result {
    size_t cuts;
    size_t states;
    bool survived;
} power_result;

#define POWER_ALL_SYNCS SIZE_MAX

/* Rebuilds each state in `folder` and asks `is_sound` about it, giving the last number that was
 * acknowledged before the cut. It stops at the first that is not, and leaves that in place.
 * The sync numbered `dropped_sync` is taken as never made. */
power_result power_cut_everywhere(const char *folder, bool (*is_sound)(int64_t acknowledged),
                                  size_t dropped_sync);

#endif
