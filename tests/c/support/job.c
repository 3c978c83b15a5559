#include "support/job.h"

#include "base/error.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

test_job job;

static void record(void *context, wp_level level, const char *message) {
    (void)context;
    size_t used = strlen(job.log);
    (void)snprintf(job.log + used, sizeof job.log - used, "%s\n", message);
    job.warnings += level == WP_WARNING;
    job.damage_reports += level == WP_DAMAGE;
}

static int64_t fake_clock(void *context) {
    (void)context;
    return job.now_ns;
}

void job_reset(void) {
    disk_reset();
    (void)job_abandon();
    job.folder = "run";
    job.has_frozen = job.supplies_frozen = false;
    job.now_ns = 480000 * JOB_HOUR_NS;
    job.keep = (wp_keep){.struct_size = sizeof job.keep};
    job.io = (wp_io){.struct_size = sizeof job.io};
    job.options = (wp_run_options){.struct_size = sizeof job.options,
                                   .every_steps = 1,
                                   .keep = &job.keep,
                                   .io = &job.io,
                                   .on_message = record,
                                   .clock_ns = fake_clock};
}

int job_enter(void **state) {
    job_reset();
    return scratch_enter(state);
}

int job_enter_memory(void **state) {
    job_reset();
    return scratch_enter_memory(state);
}

int job_leave(void **state) {
    job_reset();
    return scratch_leave(state);
}

/* ---- The state ------------------------------------------------------------------------------- */

static job_state state_of(int64_t version) {
    job_state state = {.version = version, .rate = 1.0 / (double)(version + 3)};
    wp_random_seed(&state.random, (uint64_t)version);
    for (int i = 0; i < JOB_ELEMENTS; i++) {
        state.weights[i] = (uint32_t)wp_random_next(&state.random) & 0xbfffffffU;
        state.moments[i] = (uint16_t)wp_random_next(&state.random) & 0xbfffU;
    }
    state.weights[3] |= version & JOB_NAN_WEIGHTS ? 0x7fc00000U : 0;
    state.moments[5] |= version & JOB_NAN_MOMENTS ? 0x7fc0U : 0;
    return state;
}

static const uint8_t *frozen_bytes(void) {
    static uint8_t bytes[JOB_FROZEN_BYTES];
    for (size_t i = bytes[0] ? JOB_FROZEN_BYTES : 0; i < JOB_FROZEN_BYTES; i++) {
        bytes[i] = (uint8_t)(1 + i % 251);
    }
    return bytes;
}

void job_set(int64_t version) {
    job.state = state_of(version);
}

bool job_holds(int64_t version) {
    job_state expected = state_of(version);
    return memcmp((const char *)&job.state, (const char *)&expected, sizeof expected) == 0 &&
           (!job.has_frozen || memcmp(job.frozen, frozen_bytes(), JOB_FROZEN_BYTES) == 0);
}

/* ---- Training -------------------------------------------------------------------------------- */

static wp_status register_and_resume(void) {
    job_state *state = &job.state;
    wp_error *error = &test_error;
    WP_TRY(wp_run_add_array(job.run, "model/w", WP_FLOAT32, state->weights, JOB_ELEMENTS, error));
    WP_TRY(wp_run_add_array(job.run, "adam/m", WP_BFLOAT16, state->moments, JOB_ELEMENTS, error));
    WP_TRY(wp_run_add_integer(job.run, "version", &state->version, error));
    WP_TRY(wp_run_add_real(job.run, "rate", &state->rate, error));
    WP_TRY(wp_run_add_bytes(job.run, "random", &state->random, sizeof state->random, error));
    if (job.has_frozen) {
        const int64_t shape[] = {JOB_FROZEN_BYTES};
        wp_tensor frozen = {WP_UINT8, 1, shape, job.frozen, .flags = WP_FROZEN};
        memset(job.frozen, 0, JOB_FROZEN_BYTES);
        memcpy(job.frozen, frozen_bytes(), job.supplies_frozen ? JOB_FROZEN_BYTES : 0);
        WP_TRY(wp_run_add_tensor(job.run, "model/frozen", &frozen, error));
    }
    WP_TRY(wp_run_resume(job.run, error));
    if (job.has_frozen && !wp_run_restored(job.run)) {
        memcpy(job.frozen, frozen_bytes(), JOB_FROZEN_BYTES);
    }
    return WP_OK;
}

wp_status job_open(void) {
    job.log[0] = '\0';
    job.warnings = 0;
    job.damage_reports = 0;
    job_set(0);
    WP_TRY(wp_run_open(job.folder, &job.options, &job.run, &test_error));
    wp_status status = register_and_resume();
    if (status != WP_OK) {
        (void)wp_run_abandon(job.run, NULL);
        job.run = NULL;
    }
    return status;
}

wp_status job_step(void) {
    job_set(wp_run_step(job.run) + 1);
    return wp_run_advance(job.run, &test_error);
}

wp_status job_step_and_wait(void) {
    WP_TRY(job_step());
    return wp_run_wait(job.run, &test_error);
}

wp_status job_close(void) {
    wp_run *run = job.run;
    job.run = NULL;
    return wp_run_close(run, &test_error);
}

wp_status job_abandon(void) {
    wp_run *run = job.run;
    job.run = NULL;
    return run ? wp_run_abandon(run, &test_error) : WP_OK;
}

void job_train_to(int64_t step) {
    assert_ok(job_open());
    while (wp_run_step(job.run) < step) {
        assert_ok(job_step());
    }
    assert_ok(job_close());
}

int64_t job_resumed_step(void) {
    assert_ok(job_open());
    int64_t step = wp_run_step(job.run);
    assert_true(job_holds(step));
    assert_ok(job_close());
    return step;
}

/* ---- Looking at the run ---------------------------------------------------------------------- */

static wp_listing *list_run(void) {
    wp_listing *listing = NULL;
    assert_ok(wp_listing_open(job.folder, NULL, &listing, &test_error));
    return listing;
}

const char *job_steps(void) {
    char steps[2048] = "";
    wp_listing *listing = list_run();
    for (size_t i = 0, used = 0; i < wp_listing_count(listing) && used < sizeof steps; i++) {
        used += (size_t)snprintf(steps + used, sizeof steps - used, "%s%" PRIi64, i ? " " : "",
                                 wp_listing_get(listing, i)->step);
    }
    wp_listing_free(listing);
    return text_of("%s", steps);
}

const char *job_checkpoint(int64_t step) {
    wp_listing *listing = list_run();
    size_t after = wp_listing_count(listing);
    while (after > 0 && wp_listing_get(listing, after - 1)->step != step) {
        after--;
    }
    assert_true(after > 0);
    const char *path = text_of("%s", wp_listing_get(listing, after - 1)->path);
    wp_listing_free(listing);
    return path;
}

const char *job_file(int64_t step, const char *name) {
    return text_of("%s/%s", job_checkpoint(step), name);
}

const char *job_data_file(const char *checkpoint, bool frozen) {
    const char *first = text_of("%s/" JOB_DATA, checkpoint);
    bool is_frozen = path_facts(first).st_size > JOB_FROZEN_BYTES;
    return is_frozen == frozen ? first : text_of("%s/data-00002.safetensors", checkpoint);
}

wp_status job_verify(const char *path) {
    wp_reader *reader = NULL;
    WP_TRY(wp_reader_open(path, NULL, &reader, &test_error));
    wp_status status = wp_reader_verify(reader, &job.io, &test_error);
    wp_reader_close(reader);
    return status;
}

wp_status job_verify_all(void) {
    wp_listing *listing = NULL;
    wp_status status = wp_listing_open(job.folder, NULL, &listing, &test_error);
    for (size_t i = 0; status == WP_OK && i < wp_listing_count(listing); i++) {
        status = job_verify(wp_listing_get(listing, i)->path);
    }
    wp_listing_free(listing);
    return status;
}

static size_t count_in_run(const char *pattern) {
    return count_matches(text_of("%s/%s", job.folder, pattern));
}

size_t job_litter(void) {
    size_t all = count_in_run("*") + count_in_run(".[!.]*") + count_in_run("[!.]*/*") +
                 count_in_run("[!.]*/.[!.]*");
    return all - count_in_run(".*lock") - count_in_run(".*journal") -
           2 * count_in_run("[0-9]*/manifest.json") - count_in_run("[0-9]*/data-*.safetensors") -
           count_in_run("[0-9]*/notes.json");
}

/* ---- One-shot checkpoints -------------------------------------------------------------------- */

wp_status job_save_to(const char *path, int64_t version) {
    job_state state = state_of(version);
    const int64_t shape[] = {sizeof state};
    wp_save_options options = {.struct_size = sizeof options, .step = version, .io = &job.io};
    wp_node *tree = wp_node_new(WP_DICT);
    wp_node *leaf = NULL;
    wp_status status = tree ? WP_OK : WP_OUT_OF_MEMORY(&test_error);
    WP_CHECK(status);
    WP_CHECK(
        wp_node_new_tensor(&(wp_tensor){WP_UINT8, 1, shape, .data = &state}, &leaf, &test_error));
    WP_CHECK(wp_node_put(tree, "state", leaf, &test_error));
    WP_CHECK(wp_save(path, tree, &options, &test_error));
done:
    wp_node_free(tree);
    return status;
}

wp_status job_load_from(const char *path, int64_t *version) {
    wp_reader *reader = NULL;
    job_state state = {0};
    WP_TRY(wp_reader_open(path, NULL, &reader, &test_error));
    wp_status status = wp_reader_read_bytes(reader, 0, 0, &state, sizeof state, &test_error);
    wp_reader_close(reader);
    job_state expected = state_of(state.version);
    bool whole = memcmp((const char *)&state, (const char *)&expected, sizeof state) == 0;
    *version = whole ? state.version : -1;
    return status;
}
