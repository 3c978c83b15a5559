/* Requests, allocations and disk calls fail in turn in a push, a pull and a mirrored run. Every
 * time the work succeeds or names the cause, nothing leaks, no checkpoint on either side is damaged
 * or lost, and doing the work again completes it. */
#include "base/error.h"
#include "support/bucket.h"
#include "support/job.h"
#include "support/memory.h"

#include <errno.h>
#include <ftw.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static atomic_bool struck; /* by the fault, in this trial */

/* ---- The work -------------------------------------------------------------------------------- */

typedef struct work {
    const char *name;
    void (*prepare)(void);
    wp_status (*act)(void);
    void (*check)(void); /* once it has succeeded */
    int64_t newest_step; /* in the bucket before */
    int stride;          /* for work that is slow */
} work;

static wp_status push(void) {
    return wp_mirror_push("run", BUCKET_URL, NULL, &test_error);
}

static wp_status pull(void) {
    return wp_mirror_pull(BUCKET_URL, "run", NULL, &test_error);
}

/* Gives the newest step. A pull reads every byte. */
static int64_t verify_bucket(void) {
    wp_listing *listing = NULL;
    remove_tree("copy");
    assert_ok(wp_mirror_pull(BUCKET_URL, "copy", NULL, &test_error));
    assert_ok(wp_listing_open("copy", NULL, &listing, &test_error));
    int64_t step = wp_listing_get(listing, wp_listing_count(listing) - 1)->step;
    wp_listing_free(listing);
    return step;
}

static void prepare_push(void) {
    job.has_frozen = true;
    job_train_to(1);
    assert_ok(push());
    job_train_to(2);
    assert_ok(wp_checkpoint_pin("run/000001-step-1", true, &test_error));
    assert_ok(wp_checkpoint_pin("run/000002-step-2", true, &test_error));
}

static void check_pushed(void) {
    assert_int_equal(bucket_count("manifest"), 2);
    assert_int_equal(bucket_count("notes"), 2);
}

static void prepare_pull(void) {
    prepare_push();
    assert_ok(push());
    run_shell("rm -r run/000002-step-2 run/000001-step-1/notes.json");
}

static void check_pulled(void) {
    assert_string_equal(job_steps(), "1 2");
    assert_ok(job_verify_all());
    assert_int_equal(count_matches("run/*/notes.json"), 2);
    assert_int_equal(job_litter(), 0);
}

static void prepare_mirrored(void) {
    job_train_to(3);
    assert_ok(push());
    bucket_flip_last_bit("step-3/" JOB_DATA);
    run_shell("rm -r run/0*");
    job.options.mirror = BUCKET_URL;
    job.options.blocking = true;
    job.keep.last = 1;
}

/* A new machine falls back past the damage to step 2. */
static wp_status resume_and_save(void) {
    WP_TRY(job_open());
    assert_true(wp_run_step(job.run) >= 2 && job_holds(wp_run_step(job.run)));
    wp_status status = job_step();
    if (status != WP_OK) {
        (void)wp_run_abandon(job.run, NULL);
        job.run = NULL;
    }
    return status == WP_OK ? job_close() : status;
}

static void check_mirrored(void) {
    assert_int_equal(bucket_count("step-1") + bucket_count("step-2"), 0);
    /* The damaged one stays, unless the fault kept the finding from being noted. */
    size_t damaged = bucket_count("000003-step-3/manifest");
    assert_true(damaged || struck);
    assert_int_equal(bucket_count("manifest"), 1 + damaged);
    remove_tree("run");
    assert_true(job_resumed_step() >= 3);
}

static void prepare_large(void) {
    static uint8_t bytes[(16 << 20) + 1];
    wp_run *run = NULL;
    bytes[sizeof bytes - 1] = 1;
    assert_ok(wp_run_open("run", &job.options, &run, &test_error));
    assert_ok(wp_run_add_array(run, "large", WP_UINT8, bytes, sizeof bytes, &test_error));
    assert_ok(wp_run_resume(run, &test_error));
    assert_ok(wp_run_advance(run, &test_error));
    assert_ok(wp_run_close(run, &test_error));
}

static void check_large(void) {
    assert_int_equal(verify_bucket(), 1);
    assert_int_equal(bucket_count_uploads(""), 0);
}

static const work works[] = {
    {"push", prepare_push, push, check_pushed, 1, 1},
    {"push in parts", prepare_large, push, check_large, 0, 3},
    {"pull", prepare_pull, pull, check_pulled, 2, 1},
    {"mirrored run", prepare_mirrored, resume_and_save, check_mirrored, 0, 1},
};

/* ---- The faults ------------------------------------------------------------------------------ */

/* Neighbouring allocations and disk calls fail in much the same ways, and sanitizers are slow. */
#if defined(__SANITIZE_THREAD__)
enum { STRIDE = 7 };
#elif defined(__SANITIZE_ADDRESS__)
enum { STRIDE = 2 };
#else
enum { STRIDE = 1 };
#endif

typedef enum fault_kind { REQUEST, MEMORY, DISK } fault_kind;

/* Most allocations are the JSON parser's, and test_faults fails each of those. */
static const int strides[] = {[REQUEST] = 1, [MEMORY] = 11 * STRIDE, [DISK] = STRIDE};

typedef struct fault {
    fault_kind kind;
    bool lasting;
    bucket_fate fate;
} fault;

static fault chosen;
static long chosen_number;
static const work *current_work;

static bool strikes(long number) {
    bool now = chosen.lasting ? number >= chosen_number : number == chosen_number;
    if (now) {
        struck = true;
    }
    return now;
}

static bucket_fate strike_request(long number) {
    return strikes(number) ? chosen.fate : BUCKET_SERVES;
}

static int strike_call(disk_call *call) {
    return strikes(call->number) ? EIO : 0;
}

static int link_into_run(const char *path, const struct stat *facts, int kind) {
    const char *copy = text_of("run%s", path + strlen("prepared"));
    (void)facts;
    return kind == FTW_D ? mkdir(copy, 0777) : link(path, copy);
}

static void try_one(void) {
    static const char *const causes[] = {[REQUEST] = "s3://", [MEMORY] = "", [DISK] = "put error"};
    remove_tree("run");
    assert_int_equal(ftw("prepared", link_into_run, 8), 0);
    bucket_restore();
    long held = memory_held();
    size_t descriptors = count_matches("/proc/self/fd/*");
    struck = false;
    bucket_set_rule(chosen.kind == REQUEST ? strike_request : NULL);
    disk_set_rule(chosen.kind == DISK ? strike_call : NULL);
    memory_set_rule(chosen.kind == MEMORY ? strikes : NULL);
    wp_status status = current_work->act();
    memory_set_rule(NULL);
    disk_reset();
    bucket_set_rule(NULL);

    if (status != WP_OK) {
        assert_true(struck);
        assert_fails(status, chosen.kind == MEMORY ? WP_NO_MEMORY : WP_STORAGE,
                     causes[chosen.kind]);
    }
    assert_int_equal(memory_held(), held);
    assert_int_equal(count_matches("/proc/self/fd/*"), descriptors);
    assert_ok(job_verify_all());
    if (current_work->newest_step) {
        assert_true(verify_bucket() >= current_work->newest_step);
    }
    assert_ok(struck ? current_work->act() : WP_OK);
    current_work->check();
}

static void strike_each_in_turn(fault one) {
    chosen = one;
    for (size_t i = 0; i < sizeof works / sizeof *works; i++) {
        current_work = &works[i];
        int stride = strides[chosen.kind] * (chosen.kind == REQUEST ? 1 : current_work->stride);
        job_reset();
        bucket_reset();
        remove_tree("run");
        remove_tree("prepared");
        current_work->prepare();
        bucket_save();
        assert_int_equal(rename("run", "prepared"), 0);
        chosen_number = -stride;
        do {
            chosen_number += stride;
            try_one();
        } while (struck);
        assert_true(chosen_number > 0);
        print_message("Struck the %s at %ld places.\n", current_work->name, chosen_number / stride);
    }
    current_work = NULL;
}

static int leave(void **state) {
    memory_set_rule(NULL);
    if (current_work) {
        print_error("In the %s, at number %ld. Its log:\n%s", current_work->name, chosen_number,
                    job.log);
    }
    return job_leave(state);
}

static void any_one_request_may_be_refused(void **state) {
    (void)state;
    strike_each_in_turn((fault){REQUEST, .fate = BUCKET_REFUSES});
}

static void any_one_reply_may_be_lost(void **state) {
    (void)state;
    strike_each_in_turn((fault){REQUEST, .fate = BUCKET_LOSES_REPLY});
}

static void the_network_may_die_at_any_request(void **state) {
    (void)state;
    strike_each_in_turn((fault){REQUEST, .lasting = true, .fate = BUCKET_REFUSES});
}

static void any_one_allocation_may_fail(void **state) {
    (void)state;
    strike_each_in_turn((fault){.kind = MEMORY});
}

static void any_one_disk_call_may_fail(void **state) {
    (void)state;
    strike_each_in_turn((fault){.kind = DISK});
}

#define fault_test(test) cmocka_unit_test_setup_teardown(test, job_enter_memory, leave)

int main(void) {
    const struct CMUnitTest tests[] = {
        fault_test(any_one_request_may_be_refused),     fault_test(any_one_reply_may_be_lost),
        fault_test(the_network_may_die_at_any_request), fault_test(any_one_allocation_may_fail),
        fault_test(any_one_disk_call_may_fail),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
