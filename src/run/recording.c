#include "run/recording.h"

#include "base/error.h"
#include "run/run.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* A fingerprint takes some microseconds. The steps that a resume repeats come right after a save,
 * so those always get one and are written at once. Others get one as often as costs nothing. */
enum { DENSE_STEPS = 100 };
#define FINGERPRINT_EVERY_NS (WP_SECOND_NS / 200)

/* ---- The proof, with the mutex held ---------------------------------------------------------- */

/* A job may be killed in mid-proof, so the verdict is recorded whenever its evidence doubles. */
static void record_verdict(wp_run *run, bool was_settled) {
    wp_recording *recording = &run->recording;
    wp_comparison *comparison = &recording->comparison;
    const wp_proof *proof = &comparison->proof;
    if (was_settled || (!comparison->is_settled && proof->verdict == recording->recorded_verdict &&
                        proof->steps <= 2 * recording->recorded_steps)) {
        return;
    }
    recording->recorded_verdict = proof->verdict;
    recording->recorded_steps = proof->steps;
    wp_journal_event(run->config.journal,
                     &(wp_event){WP_EVENT_VERDICT, comparison->base_step, .text = proof->cause,
                                 .verdict = proof->verdict, .compared_steps = proof->steps});
    if (proof->verdict == WP_DIVERGED) {
        wp_inbox_post(&run->inbox, WP_DIVERGENCE,
                      "The resume of %s from step %" PRId64 " has diverged from the steps that it "
                      "repeats. %s If you have changed the job on purpose, all is well.",
                      run->config.directory, comparison->base_step, proof->cause);
    }
    if (comparison->is_settled) {
        wp_comparison_free(comparison);
    }
}

static void settle(wp_run *run, const char *reason) {
    wp_recording *recording = &run->recording;
    pthread_mutex_lock(&recording->mutex);
    bool was_settled = recording->comparison.is_settled || !recording->has_proof;
    wp_comparison_settle(&recording->comparison, reason);
    record_verdict(run, was_settled);
    pthread_mutex_unlock(&recording->mutex);
}

static void compare(wp_run *run, int64_t step, const wp_step_value *values, size_t count,
                    bool is_complete) {
    wp_recording *recording = &run->recording;
    pthread_mutex_lock(&recording->mutex);
    if (wp_comparison_find(&recording->comparison, step)) {
        wp_comparison_repeat(&recording->comparison, step, values, count, is_complete);
        record_verdict(run, false);
    }
    pthread_mutex_unlock(&recording->mutex);
}

bool wp_run_proof(wp_run *run, wp_proof *proof) {
    pthread_mutex_lock(&run->recording.mutex);
    *proof = run->recording.comparison.proof;
    pthread_mutex_unlock(&run->recording.mutex);
    return run->recording.has_proof;
}

void wp_run_note_change(wp_run *run, const char *what) {
    wp_recording *recording = &run->recording;
    if (*recording->id) {
        wp_journal_event(run->config.journal,
                         &(wp_event){WP_EVENT_CHANGE, run->step, .text = what});
        settle(run, what);
    } else if (!*recording->change) {
        (void)snprintf(recording->change, sizeof recording->change, "%s", what);
    }
}

/* ---- Opening --------------------------------------------------------------------------------- */

static bool is_blank(wp_hash hash) {
    return wp_hash_equal(hash, (wp_hash){0});
}

/* A job that was killed before its first save is still the same run. A folder that was emptied of
 * its checkpoints, or given another run's, is not. */
static bool is_of_another_run(const wp_run *run, const wp_page_header *header) {
    wp_hash own = run->folder->identity;
    return wp_run_restored(run) ? !is_blank(own) && !wp_hash_equal(own, header->run)
                                : header->known_commit > 0;
}

static wp_status open_journal(wp_run *run, const wp_path *path, wp_hash *id, wp_error *error) {
    wp_journal_end end;
    wp_path aside;
    WP_TRY(wp_journal_find_end(path->text, &end, error));
    if (end.header.version == WP_JOURNAL_VERSION && is_of_another_run(run, &end.header)) {
        WP_TRY(wp_path_format(&aside, error, "%s.old", path->text));
        WP_TRY(wp_path_rename(path->text, aside.text, error));
        end = (wp_journal_end){0};
    }
    *id = end.header.run = end.header.version ? end.header.run : *id;
    run->folder->identity = wp_run_restored(run) ? run->folder->identity : *id;
    return wp_journal_open(path->text, &end, &run->inbox,
                           wp_staging_allows_thread(&run->staging, false), &run->config.journal,
                           error);
}

/* Why there is nothing to compare, or NULL. */
static const char *find_repeats(wp_run *run, const char *path, const wp_event *resume,
                                wp_error *problem) {
    wp_comparison *comparison = &run->recording.comparison;
    if (!run->config.journal) {
        return "The run keeps no journal.";
    }
    if (wp_journal_find_repeats(path, resume, comparison, problem) != WP_OK) {
        return problem->message;
    }
    wp_comparison_begin(comparison);
    return NULL;
}

static void begin_proof(wp_run *run, const char *path, const wp_summary *restored) {
    const wp_run_options *options = &run->config.options;
    wp_recording *recording = &run->recording;
    wp_comparison *comparison = &recording->comparison;
    wp_event resume = wp_event_at(WP_EVENT_RESUME, restored, comparison->proof.cause);
    wp_error problem;
    *comparison =
        (wp_comparison){run->step, options->rounding > 0 ? options->rounding : WP_ROUNDING,
                        options->is_inexact, .context = options->context};
    if (restored->about.world_size != run->ranks.group.world_size) {
        wp_run_note_change(run, "The number of ranks has changed.");
    }
    const char *obstacle =
        *recording->change ? recording->change : find_repeats(run, path, &resume, &problem);
    if (obstacle) {
        wp_comparison_settle(comparison, obstacle);
        wp_comparison_free(comparison);
    }
    wp_journal_event(run->config.journal, &resume);
    if (*recording->change) {
        wp_journal_event(run->config.journal,
                         &(wp_event){WP_EVENT_CHANGE, run->step, .text = recording->change});
    }
}

static wp_hash begin_journal(wp_run *run) {
    const char *directory = run->config.directory;
    wp_hash id = run->folder->identity;
    wp_error problem;
    wp_path path;
    /* A checkpoint that was saved outside a run, and then moved into one, has no id. */
    id = is_blank(id) ? wp_hash_bytes(directory, strlen(directory)) : id;
    if (!run->config.options.no_journal &&
        (wp_path_join(&path, directory, WP_JOURNAL_NAME, &problem) != WP_OK ||
         open_journal(run, &path, &id, &problem) != WP_OK)) {
        wp_inbox_post(&run->inbox, WP_WARNING, "%s Training goes on, with no journal.",
                      problem.message);
    }
    if (wp_run_restored(run)) {
        begin_proof(run, path.text, wp_catalog_summary(&run->restored, 0));
    } else {
        wp_journal_event(run->config.journal, &(wp_event){WP_EVENT_START, run->step,
                                                          .text = run->config.options.start_from});
    }
    /* The id is in the file before the program sees it. */
    wp_journal_flush(run->config.journal);
    return id;
}

/* The other ranks have the verdict, and where to find its cause. */
static void take_verdict(wp_run *run, wp_verdict verdict, int64_t steps) {
    wp_comparison *comparison = &run->recording.comparison;
    comparison->proof =
        (wp_proof){verdict, steps, verdict == WP_DIVERGED ? comparison->base_step + steps : 0, ""};
    (void)snprintf(comparison->proof.cause, sizeof comparison->proof.cause, "%s",
                   verdict == WP_EXACT ? "" : "Rank 0 compares the steps, and has the cause.");
}

wp_status wp_recording_begin(wp_run *run, wp_error *error) {
    wp_recording *recording = &run->recording;
    wp_agreement agreement = {0};
    wp_hash id = {0};
    recording->has_proof = wp_run_restored(run) != NULL;
    recording->dense_until = run->step + DENSE_STEPS;
    if (wp_ranks_lead(&run->ranks)) {
        id = begin_journal(run);
    } else {
        recording->comparison = (wp_comparison){run->step, .is_settled = true};
        take_verdict(run, WP_UNPROVEN, 0);
    }
    memcpy(agreement.leader, id.bytes, sizeof id.bytes);
    agreement.highest = recording->comparison.step_count;
    WP_TRY(wp_ranks_agree(&run->ranks, WP_CALL_RESUME, run->step, WP_OK, &agreement, error));
    memcpy(id.bytes, agreement.leader, sizeof id.bytes);
    for (size_t i = 0; i < sizeof id.bytes; i++) {
        (void)snprintf(recording->id + 2 * i, 3, "%02x", id.bytes[i]);
    }
    recording->sharing_step = agreement.highest ? run->step + (int64_t)agreement.highest : 0;
    return WP_OK;
}

const char *wp_run_id(const wp_run *run) {
    return run->recording.id;
}

/* ---- Steps ----------------------------------------------------------------------------------- */

static bool is_fingerprint_due(wp_run *run, int64_t now_ns) {
    wp_recording *recording = &run->recording;
    bool due = run->step < recording->dense_until ||
               (uint64_t)(now_ns - recording->fingerprint_ns) >= FINGERPRINT_EVERY_NS;
    if (!due && run->step < recording->sharing_step) {
        pthread_mutex_lock(&recording->mutex);
        const wp_repeat *repeat = wp_comparison_find(&recording->comparison, run->step + 1);
        due = repeat && repeat->has_fingerprint;
        pthread_mutex_unlock(&recording->mutex);
    }
    return due;
}

bool wp_run_wants_fingerprint(wp_run *run) {
    return run->config.journal && run->fork_depth == wp_fork_depth() &&
           is_fingerprint_due(run, wp_clock_wall_ns());
}

static size_t add_values(wp_step_value *values, size_t count, const wp_metric *more,
                         size_t more_count, bool is_fingerprint) {
    for (size_t i = 0; i < more_count; i++) {
        if (more[i].name) {
            values[count++] = (wp_step_value){more[i].name, more[i].value, is_fingerprint};
        }
    }
    return count;
}

/* Those that were set since the last step ended. */
static size_t add_new_metrics(const wp_run *run, size_t count) {
    for (size_t i = 0; i < run->metrics.count; i++) {
        const wp_step_metric *metric = &run->metrics.items[i];
        if (!metric->spent) {
            run->recording.values[count++] = (wp_step_value){metric->name, metric->value, false};
        }
    }
    return count;
}

static bool reserve_values(wp_run *run, size_t more) {
    return WP_RESERVE(run->recording.values, run->recording.value_capacity,
                      run->metrics.count + more + 1, NULL) == WP_OK;
}

static void record_step(wp_run *run, const wp_step_record *record) {
    wp_recording *recording = &run->recording;
    wp_metric clues[WP_REGISTERED_CLUES];
    int64_t now_ns = wp_clock_wall_ns();
    size_t clue_count = run->registry.clue_count && is_fingerprint_due(run, now_ns)
                            ? wp_registry_fingerprint(&run->registry, clues)
                            : 0;
    size_t count = 0;
    if (reserve_values(run, record->metric_count + record->fingerprint_count + clue_count)) {
        wp_step_value *values = recording->values;
        count = add_values(values, add_new_metrics(run, 0), record->metrics, record->metric_count,
                           false);
        count = add_values(values, count, record->fingerprint, record->fingerprint_count, true);
        count = add_values(values, count, clues, clue_count, true);
    }
    if (clue_count || record->fingerprint_count) {
        recording->fingerprint_ns = now_ns;
    }
    wp_journal_values(run->config.journal, WP_RECORD_STEP, run->step + 1, now_ns, recording->values,
                      count, run->step < recording->dense_until);
    if (run->step < recording->sharing_step) {
        compare(run, run->step + 1, recording->values, count, !record->more_later);
    }
}

wp_status wp_recording_step(wp_run *run, const wp_step_record *record, wp_error *error) {
    wp_proof proof;
    if (run->config.journal) {
        record_step(run, record);
    }
    if (run->step + 1 != run->recording.sharing_step || run->ranks.group.world_size == 1) {
        return WP_OK;
    }
    (void)wp_run_proof(run, &proof);
    wp_agreement agreement = {.leader = {proof.verdict, (uint64_t)proof.steps}};
    WP_TRY(wp_ranks_agree(&run->ranks, WP_CALL_ADVANCE, run->step + 1, WP_OK, &agreement, error));
    if (!wp_ranks_lead(&run->ranks)) {
        take_verdict(run, (wp_verdict)agreement.leader[0], (int64_t)agreement.leader[1]);
    }
    return WP_OK;
}

void wp_run_record_late(wp_run *run, int64_t step, const wp_metric *metrics, size_t count) {
    if (!run->config.journal || run->fork_depth != wp_fork_depth()) {
        return;
    }
    wp_step_value *values = calloc(count + 1, sizeof *values);
    count = values ? add_values(values, 0, metrics, count, false) : 0;
    if (count) {
        wp_journal_values(run->config.journal, WP_RECORD_VALUES_OF_STEP, step, wp_clock_wall_ns(),
                          values, count, false);
    }
    compare(run, step, values, count, true);
    free(values);
}

void wp_run_flush_journal(wp_run *run) {
    if (run->fork_depth == wp_fork_depth()) {
        wp_journal_flush(run->config.journal);
    }
}

/* ---- Events ---------------------------------------------------------------------------------- */

void wp_recording_metrics_of_save(wp_run *run) {
    size_t count = run->config.journal && reserve_values(run, 0) ? add_new_metrics(run, 0) : 0;
    if (count) {
        wp_journal_values(run->config.journal, WP_RECORD_VALUES_OF_STEP, run->step,
                          wp_clock_wall_ns(), run->recording.values, count, false);
    }
}

void wp_recording_save(wp_run *run, const wp_summary *summary, const char *reason) {
    wp_event event = wp_event_at(WP_EVENT_SAVE, summary, reason);
    event.commit = event.commit ? event.commit : run->folder->last_commit + 1;
    wp_journal_event(run->config.journal, &event);
    run->recording.dense_until = run->step + DENSE_STEPS;
}

void wp_recording_rollback(wp_run *run, const char *kept) {
    wp_event event = wp_event_at(WP_EVENT_ROLLBACK, wp_catalog_summary(&run->restored, 0), kept);
    settle(run, "The run was rolled back.");
    run->recording.sharing_step = 0;
    wp_journal_event(run->config.journal, &event);
}

void wp_recording_end(wp_run *run, const char *why) {
    settle(run, NULL);
    wp_journal_event(run->config.journal, &(wp_event){WP_EVENT_END, run->step, .text = why});
    wp_journal_flush(run->config.journal);
}

void wp_recording_free(wp_run *run) {
    wp_journal_close(run->config.journal);
    wp_comparison_free(&run->recording.comparison);
    free(run->recording.values);
}
