#include "run/journal.h"

#include "base/checked.h"
#include "base/error.h"
#include "os/file.h"
#include "os/parallel.h"

#include <stdio.h>
#include <stdlib.h>

#define WRITE_EVERY_NS (WP_SECOND_NS / 40)
#define SYNC_EVERY_NS WP_SECOND_NS
/* A write that takes longer has gone over a network, and a step must not wait for another. */
#define QUICK_WRITE_NS (WP_SECOND_NS / 2000)

enum { HELP_FROM_BYTES = 1 << 20, DROP_FROM_BYTES = 8 << 20 };

typedef enum thread_state { NO_THREAD, RUNNING, ENDED } thread_state;

/* What appending uses. */
typedef struct intake {
    pthread_mutex_t mutex;
    pthread_cond_t closed;
    wp_journal_encoder encoder;
    wp_buffer bytes;
    pthread_t thread;
    thread_state state;
    bool closing;
    bool may_use_thread;
} intake;

/* What writing uses. Its mutex is taken first. */
typedef struct outlet {
    pthread_mutex_t mutex;
    wp_file file;
    uint64_t inode;
    uint64_t offset;   /* of `bytes` */
    uint64_t tried_to; /* a longer file is not this writer's work */
    wp_buffer bytes;
} outlet;

struct wp_journal {
    wp_path path;
    wp_inbox *inbox;
    intake in;
    outlet out;
    atomic_bool unsynced;
    atomic_bool failing;
    atomic_bool slow;
    atomic_bool warned;
};

static void warn(wp_journal *journal, const char *problem) {
    if (journal->inbox && !atomic_exchange(&journal->warned, true)) {
        wp_inbox_post(journal->inbox, WP_WARNING,
                      "%s Training goes on, but the journal may lack steps.", problem);
    }
}

/* ---- Writing --------------------------------------------------------------------------------- */

static wp_status write_bytes(wp_journal *journal, wp_error *error) {
    outlet *out = &journal->out;
    wp_path_facts facts;
    if (!out->bytes.size) {
        return WP_OK;
    }
    WP_TRY(out->file.path ? WP_OK : wp_file_open_shared(&out->file, journal->path.text, error));
    WP_TRY(wp_path_inspect(journal->path.text, &facts, error));
    out->inode = out->inode ? out->inode : facts.inode;
    if (facts.kind != WP_PATH_FILE || facts.inode != out->inode ||
        facts.size_bytes > out->tried_to) {
        return WP_FAIL(error, WP_LOCKED, "%s was moved, deleted or written to by another job.",
                       journal->path.text);
    }
    out->tried_to = out->offset + out->bytes.size;
    WP_TRY(wp_file_write(&out->file, out->offset, out->bytes.data, out->bytes.size, error));
    out->offset = out->tried_to;
    wp_buffer_truncate(&out->bytes, 0);
    journal->unsynced = true;
    return WP_OK;
}

/* Needs the outlet's mutex. What failed last time goes first. */
static void drain(wp_journal *journal) {
    wp_error error;
    int64_t began_ns = wp_clock_steady_ns();
    uint64_t offset = journal->out.file.path ? journal->out.offset : 0;
    wp_status status = write_bytes(journal, &error);
    if (status == WP_OK) {
        pthread_mutex_lock(&journal->in.mutex);
        status = wp_buffer_check(&journal->in.bytes, &error);
        if (status == WP_OK) {
            wp_buffer emptied = journal->out.bytes;
            journal->out.bytes = journal->in.bytes;
            journal->in.bytes = emptied;
        }
        pthread_mutex_unlock(&journal->in.mutex);
    }
    journal->failing = status != WP_OK || write_bytes(journal, &error) != WP_OK;
    if (offset && journal->out.offset != offset) {
        journal->slow = wp_clock_steady_ns() - began_ns > QUICK_WRITE_NS;
    }
    if (journal->failing) {
        warn(journal, error.message);
    }
}

void wp_journal_flush(wp_journal *journal) {
    if (journal) {
        pthread_mutex_lock(&journal->out.mutex);
        drain(journal);
        pthread_mutex_unlock(&journal->out.mutex);
    }
}

static void sync_file(wp_journal *journal) {
    wp_error error;
    if (atomic_exchange(&journal->unsynced, false) &&
        wp_file_sync(&journal->out.file, &error) != WP_OK) {
        warn(journal, error.message);
    }
}

static void *keep_writing(void *argument) {
    wp_journal *journal = argument;
    intake *in = &journal->in;
    int64_t synced_ns = wp_clock_steady_ns();
    for (bool ended = false; !ended;) {
        wp_journal_flush(journal);
        if (wp_clock_steady_ns() - synced_ns >= SYNC_EVERY_NS) {
            sync_file(journal);
            synced_ns = wp_clock_steady_ns();
        }
        pthread_mutex_lock(&in->mutex);
        if (!in->closing) {
            wp_condition_wait(&in->closed, &in->mutex,
                              journal->failing ? SYNC_EVERY_NS : WRITE_EVERY_NS);
        }
        ended = in->closing || !(in->bytes.size || journal->unsynced || journal->failing);
        in->state = ended ? ENDED : RUNNING;
        pthread_mutex_unlock(&in->mutex);
    }
    return NULL;
}

/* ---- Appending ------------------------------------------------------------------------------- */

/* Gives up the intake's mutex. */
static void end_append(wp_journal *journal, bool at_once) {
    intake *in = &journal->in;
    if (in->state == ENDED) {
        pthread_join(in->thread, NULL);
    }
    if (in->state != RUNNING) {
        bool started = in->may_use_thread && wp_thread_start(&in->thread, keep_writing, journal);
        in->state = started ? RUNNING : NO_THREAD;
    }
    /* A loop can be faster than the thread gets its turns, or than a sync ends. */
    bool helps = (at_once && !journal->slow) || in->bytes.size >= HELP_FROM_BYTES;
    helps = in->state == NO_THREAD || (helps && !journal->failing);
    pthread_mutex_unlock(&in->mutex);
    if (helps && pthread_mutex_trylock(&journal->out.mutex) == 0) {
        drain(journal);
        pthread_mutex_unlock(&journal->out.mutex);
    }
}

void wp_journal_values(wp_journal *journal, wp_record_kind kind, int64_t step, int64_t time_ns,
                       const wp_step_value *values, size_t count, bool at_once) {
    if (!journal) {
        return;
    }
    intake *in = &journal->in;
    pthread_mutex_lock(&in->mutex);
    if (in->bytes.size < DROP_FROM_BYTES) {
        wp_journal_encode_values(&in->encoder, kind, step, time_ns, values, count, &in->bytes);
    } else {
        warn(journal, "The disk does not keep up with the steps.");
    }
    end_append(journal, at_once);
}

void wp_journal_event(wp_journal *journal, const wp_event *event) {
    if (!journal) {
        return;
    }
    wp_event timed = *event;
    timed.time_ns = wp_clock_wall_ns();
    pthread_mutex_lock(&journal->in.mutex);
    wp_journal_encode_event(&journal->in.encoder, &timed, &journal->in.bytes);
    end_append(journal, true);
}

wp_event wp_event_at(wp_event_kind kind, const wp_summary *checkpoint, const char *text) {
    return (wp_event){kind, checkpoint->about.step, .text = text,
                      .commit =
                          checkpoint->copy_of ? checkpoint->copy_of : checkpoint->about.commit,
                      .checkpoint_time_ns = checkpoint->about.time_ns};
}

wp_words wp_rollback_words(const wp_rollback *rollback) {
    wp_words words = {""};
    for (size_t i = 0; i < rollback->keep_count; i++) {
        size_t size = strlen(words.text);
        (void)snprintf(words.text + size, sizeof words.text - size, "%s%s%s", i ? ", " : "Kept ",
                       rollback->keep[i], i + 1 < rollback->keep_count ? "" : ".");
    }
    return words;
}

/* ---- Opening and closing --------------------------------------------------------------------- */

wp_status wp_journal_open(const char *path, const wp_journal_end *end, wp_inbox *inbox,
                          bool may_use_thread, wp_journal **out, wp_error *error) {
    *out = NULL;
    if (end->header.version > WP_JOURNAL_VERSION) {
        return WP_FAIL(error, WP_TOO_NEW, "A later release of Waypost wrote %s.", path);
    }
    wp_journal *journal = malloc(sizeof *journal);
    WP_TRY(journal ? WP_OK : WP_OUT_OF_MEMORY(error));
    *journal = (wp_journal){
        .inbox = inbox,
        .in = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER,
               .encoder = {end->header, end->size_bytes, .name_count = end->name_count},
               .may_use_thread = may_use_thread},
        .out = {PTHREAD_MUTEX_INITIALIZER, .offset = end->size_bytes, .tried_to = end->size_bytes}};
    (void)wp_path_format(&journal->path, NULL, "%s", path);
    *out = journal;
    return WP_OK;
}

void wp_journal_close(wp_journal *journal) {
    if (!journal) {
        return;
    }
    intake *in = &journal->in;
    pthread_mutex_lock(&in->mutex);
    in->closing = true;
    bool started = in->state != NO_THREAD;
    pthread_cond_signal(&in->closed);
    pthread_mutex_unlock(&in->mutex);
    if (started) {
        pthread_join(in->thread, NULL);
    }
    wp_journal_flush(journal);
    sync_file(journal);
    wp_file_close(&journal->out.file);
    wp_buffer_free(&journal->out.bytes);
    wp_buffer_free(&in->bytes);
    wp_journal_encoder_free(&in->encoder);
    free(journal);
}

void wp_journal_note_rollback(const char *directory, const wp_summary *target, const char *text) {
    wp_event event = wp_event_at(WP_EVENT_ROLLBACK, target, text);
    wp_journal *journal = NULL;
    wp_journal_end end;
    wp_path path;
    if (wp_path_join(&path, directory, WP_JOURNAL_NAME, NULL) == WP_OK &&
        wp_journal_find_end(path.text, &end, NULL) == WP_OK && end.size_bytes &&
        wp_journal_open(path.text, &end, NULL, false, &journal, NULL) == WP_OK) {
        wp_journal_event(journal, &event);
        wp_journal_close(journal);
    }
}
