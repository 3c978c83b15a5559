/* Each allocation and each I/O call fails in turn, in each kind of work. Every time the work either
 * succeeds or names the cause, nothing leaks, and the old or the new checkpoint is whole. */
#include "base/error.h"
#include "support/job.h"
#include "support/memory.h"

#include <errno.h>
#include <ftw.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* ---- The work -------------------------------------------------------------------------------- */

typedef struct work {
    const char *name;
    void (*prepare)(void);
    wp_status (*act)(void);
    void (*check)(bool succeeded); /* runs with the faults over */
} work;

static void prepare_one_step(void) {
    job.keep.last = 1;
    job_train_to(1);
}

static void prepare_linked(void) {
    job.has_frozen = true;
    job.options.blocking = true;
    prepare_one_step();
}

static void prepare_rotted(void) {
    job.has_frozen = job.options.blocking = true;
    job.keep.last = 2;
    job_train_to(2);
    flip_bits(job_data_file(job_checkpoint(2), true), -1, 1);
}

static wp_status finish(wp_status status) {
    if (status == WP_OK) {
        return job_close();
    }
    (void)wp_run_abandon(job.run, NULL);
    job.run = NULL;
    return status;
}

static wp_status resume_and_save(void) {
    WP_TRY(job_open());
    assert_true(job_holds(1));
    return finish(job_step());
}

static void check_saved(bool succeeded) {
    assert_int_equal(job.damage_reports, 0);
    assert_ok(job_verify_all());
    assert_in_range(job_resumed_step(), succeeded ? 2 : 1, 2);
    assert_int_equal(job.damage_reports, 0);
    assert_int_equal(job_litter(), 0);
}

static wp_status heal_and_save(void) {
    WP_TRY(job_open());
    assert_true(job_holds(wp_run_step(job.run)));
    return finish(job_step());
}

static void check_healed(bool succeeded) {
    assert_in_range(job_resumed_step(), 2, 3);
    assert_ok(succeeded ? job_verify("run") : WP_OK);
}

static void prepare_three_steps(void) {
    job.options.blocking = true;
    job_train_to(3);
}

static void prepare_damaged(void) {
    prepare_three_steps();
    flip_bits("run/000003-step-3/" JOB_DATA, -1, 1);
}

static wp_status fall_back_and_roll_back(void) {
    WP_TRY(job_open());
    assert_true(job_holds(2));
    wp_status status = wp_run_restore(job.run, &(int64_t){1}, &test_error);
    assert_true(status != WP_OK || job_holds(1));
    return finish(status);
}

static void check_restored(bool succeeded) {
    (void)succeeded;
    assert_string_equal(job_steps(), "1 2 3");
    assert_int_equal(job_resumed_step(), 2);
}

/* The journal holds a step that the resume repeats. */
static void prepare_journal(void) {
    job.options.no_journal = false;
    job.options.blocking = true;
    job_train_to(1);
    job.options.every_steps = 5;
    assert_ok(job_open());
    assert_ok(job_step());
    assert_ok(job_abandon());
}

static void check_journal(bool succeeded) {
    wp_history *history = NULL;
    assert_ok(wp_history_open("run", &history, &test_error));
    wp_history_free(history);
    check_saved(succeeded);
}

static wp_status roll_back_from_outside(void) {
    wp_rollback rollback = {sizeof rollback, true, 1, .keep = &(const char *){"adam"}, 1};
    return wp_roll_back("run", &rollback, &job.io, &(wp_answer){0}, &test_error);
}

/* A disk that dies just after the commit's rename leaves no way to take that back. */
static void check_rolled_back(bool succeeded) {
    assert_ok(job_verify_all());
    if (succeeded || strcmp(job_steps(), "1 2 3") != 0) {
        assert_string_equal(job_steps(), "1 2 3 1");
    }
}

static bool pin_acknowledged;

static wp_status pin_and_prune(void) {
    wp_listing *listing = NULL;
    pin_acknowledged = false;
    WP_TRY(wp_checkpoint_pin("run/000001-step-1", true, &test_error));
    pin_acknowledged = true;
    job.keep.last = 1;
    WP_TRY(wp_prune("run", &job.keep, false, &job.io, &listing, &test_error));
    wp_listing_free(listing);
    return WP_OK;
}

static void check_pruned(bool succeeded) {
    bool all_there = strcmp(job_steps(), "1 2 3") == 0;
    assert_true(all_there ? !succeeded : pin_acknowledged && strcmp(job_steps(), "1 3") == 0);
    assert_ok(job_verify_all());
    assert_ok(pin_and_prune());
    assert_string_equal(job_steps(), "1 3");
    assert_int_equal(job_litter(), 0);
}

static void prepare_saved(void) {
    assert_ok(job_save_to("run/best", 1));
}

static wp_status save_over(void) {
    return job_save_to("run/best", 2);
}

static void check_holds_old_or_new(const char *path, bool succeeded) {
    int64_t version = 0;
    assert_ok(job_load_from(path, &version));
    assert_in_range(version, succeeded ? 2 : 1, 2);
}

static void check_saved_over(bool succeeded) {
    check_holds_old_or_new("run/best", succeeded);
    assert_ok(save_over());
    assert_int_equal(count_matches("run/*") + count_matches("run/.[!.]*"), 1);
}

/* A conversion reads one format and replaces an earlier result in another. */
static const char *source;
static const char *target;
static uint64_t shard_bytes;

static wp_status convert(const char *from, const char *to, uint64_t shards) {
    wp_convert_options options = {sizeof options, .shard_bytes = shards, .overwrite = true};
    wp_reader *reader = NULL;
    WP_TRY(wp_reader_open(from, NULL, &reader, &test_error));
    wp_status status = wp_convert(reader, to, &options, &test_error);
    wp_reader_close(reader);
    return status;
}

static void prepare_conversion(const char *from, const char *to, uint64_t shards) {
    source = from;
    target = to;
    shard_bytes = shards;
    assert_ok(job_save_to("run/old", 1));
    assert_ok(job_save_to("run/new", 2));
    assert_ok(convert("run/old", target, shard_bytes));
    assert_ok(convert("run/new", source, 0));
}

static void prepare_to_safetensors(void) {
    prepare_conversion("run/a", "run/b.safetensors", 0);
}

static void prepare_to_npz(void) {
    prepare_conversion("run/a.safetensors", "run/b.npz", 0);
}

static void prepare_to_waypost(void) {
    prepare_conversion("run/a.npz", "run/b", 0);
}

static void prepare_to_shards(void) {
    prepare_conversion("run/a.safetensors", "run/b", 1000);
}

static wp_status convert_over(void) {
    return convert(source, target, shard_bytes);
}

static void check_converted(bool succeeded) {
    check_holds_old_or_new(target, succeeded);
    /* What a failure leaves behind must not be in the next attempt's way. */
    if (count_matches("run/*") + count_matches("run/.[!.]*") != 4) {
        assert_ok(convert_over());
    }
}

static const work works[] = {
    {"background save", prepare_one_step, resume_and_save, check_saved},
    {"blocking save with a link", prepare_linked, resume_and_save, check_saved},
    {"heal and spare", prepare_rotted, heal_and_save, check_healed},
    {"fall-back and rollback", prepare_damaged, fall_back_and_roll_back, check_restored},
    {"resume with a journal", prepare_journal, resume_and_save, check_journal},
    {"rollback from outside", prepare_three_steps, roll_back_from_outside, check_rolled_back},
    {"pin and prune", prepare_three_steps, pin_and_prune, check_pruned},
    {"one-shot save", prepare_saved, save_over, check_saved_over},
    {"convert to safetensors", prepare_to_safetensors, convert_over, check_converted},
    {"convert to npz", prepare_to_npz, convert_over, check_converted},
    {"convert to Waypost", prepare_to_waypost, convert_over, check_converted},
    {"convert to shards", prepare_to_shards, convert_over, check_converted},
};

/* ---- The faults ------------------------------------------------------------------------------ */

enum { SHORT_COUNT = -1 };

/* Neighbouring places race in the same ways, and TSan makes each trial slow. */
#ifdef __SANITIZE_THREAD__
enum { STRIDE = 7 };
#elif defined(__SANITIZE_ADDRESS__)
enum { STRIDE = 2 };
#else
enum { STRIDE = 1 };
#endif

typedef struct fault {
    int cause; /* ENOMEM strikes allocations, and the others I/O calls */
    bool lasting;
    bool harmless; /* the work must succeed all the same */
} fault;

static fault chosen;
static long chosen_number;
static const work *current_work;
static atomic_bool struck;
static atomic_bool struck_a_sync;
static char struck_call[4200];

static bool strikes(long number) {
    if (number == chosen_number) {
        struck = true;
    }
    return chosen.lasting ? number >= chosen_number : number == chosen_number;
}

/* After a failed fsync Linux may drop the file's unwritten pages, and report success next time. */
static void lose_pages(int fd) {
    struct stat facts;
    if (fstat(fd, &facts) == 0 && S_ISREG(facts.st_mode) && ftruncate(fd, 0) == 0) {
        (void)!ftruncate(fd, facts.st_size);
    }
}

static bool takes_space(disk_kind kind) {
    return kind == DISK_CREATE || kind == DISK_WRITE || kind == DISK_ALLOCATE ||
           kind == DISK_MKDIR || kind == DISK_LINK || kind == DISK_RENAME || kind == DISK_SYNC;
}

static int strike_call(disk_call *call) {
    if (!strikes(call->number) || (chosen.cause == ENOSPC && !takes_space(call->kind))) {
        return 0;
    }
    if (call->number == chosen_number) {
        (void)snprintf(struck_call, sizeof struck_call, "%s %s", disk_kind_name(call->kind),
                       call->path);
    }
    if (chosen.cause == SHORT_COUNT) {
        bool transfers = call->kind == DISK_READ || call->kind == DISK_WRITE;
        call->size -= transfers ? call->size / 3 : 0;
        return 0;
    }
    /* From a lock, EACCES is no failure: it means that another process holds it. */
    if (chosen.cause == EACCES && call->kind == DISK_LOCK) {
        return 0;
    }
    if (call->kind == DISK_SYNC && chosen.cause != EINTR) {
        struck_a_sync = true;
        lose_pages(call->fd);
    }
    return chosen.cause;
}

static void check_error(wp_status status) {
    if (chosen.harmless || status == WP_OK) {
        assert_ok(status);
        assert_true(!struck_a_sync || job.warnings + job.damage_reports > 0);
    } else if (chosen.cause == ENOMEM) {
        assert_fails(status, WP_NO_MEMORY, "");
        assert_true(strstr(test_error.message, "memory") || strstr(test_error.message, "thread"));
    } else {
        assert_fails(status, WP_STORAGE, strerror(chosen.cause));
        assert_int_equal(test_error.system_error, chosen.cause);
        assert_contains(test_error.message, "run");
    }
}

static int copy_file(const char *from, const char *to) {
    char bytes[4096];
    FILE *in = fopen(from, "rb");
    FILE *out = fopen(to, "wb");
    assert_true(in && out);
    (void)fwrite(bytes, 1, fread(bytes, 1, sizeof bytes, in), out);
    return fclose(in) | fclose(out);
}

/* Committed files never change, so every trial can start from links to the same ones. */
static int link_into_run(const char *path, const struct stat *facts, int kind) {
    const char *copy = text_of("run%s", path + strlen("prepared"));
    (void)facts;
    return kind == FTW_D             ? mkdir(copy, 0777)
           : strstr(path, "journal") ? copy_file(path, copy)
                                     : link(path, copy);
}

static void try_one(void) {
    remove_tree("run");
    assert_int_equal(ftw("prepared", link_into_run, 8), 0);
    long held = memory_held();
    size_t descriptors = count_matches("/proc/self/fd/*");
    struck = false;
    struck_a_sync = false;
    job.warnings = 0;
    job.damage_reports = 0;
    test_error = (wp_error){0};

    if (chosen.cause == ENOMEM) {
        memory_set_rule(strikes);
    } else {
        disk_set_rule(strike_call);
    }
    wp_status status = current_work->act();
    memory_set_rule(NULL);
    disk_reset();

    check_error(status);
    assert_int_equal(memory_held(), held);
    assert_int_equal(count_matches("/proc/self/fd/*"), descriptors);
    current_work->check(status == WP_OK);
}

static void strike_each_in_turn(fault one) {
    long total = 0;
    chosen = one;
    for (size_t i = 0; i < sizeof works / sizeof *works; i++) {
        current_work = &works[i];
        job_reset();
        job.options.no_journal = true;
        remove_tree("run");
        remove_tree("prepared");
        current_work->prepare();
        assert_int_equal(rename("run", "prepared"), 0);
        chosen_number = -STRIDE;
        do {
            chosen_number += STRIDE;
            try_one();
        } while (struck);
        assert_true(chosen_number > 10);
        total += chosen_number / STRIDE;
    }
    current_work = NULL;
    print_message("Struck at each of %ld places.\n", total);
}

/* An assertion cannot say which of the thousands of trials it belongs to. */
static int leave(void **state) {
    memory_set_rule(NULL);
    if (current_work) {
        print_error("In the %s, at number %ld %s\n", current_work->name, chosen_number,
                    chosen.cause == ENOMEM ? "" : struck_call);
    }
    return job_leave(state);
}

static void any_one_allocation_may_fail(void **state) {
    (void)state;
    strike_each_in_turn((fault){.cause = ENOMEM});
}

static void memory_may_run_out_for_good_at_any_allocation(void **state) {
    (void)state;
    strike_each_in_turn((fault){.cause = ENOMEM, .lasting = true});
}

static void any_one_call_may_fail(void **state) {
    (void)state;
    strike_each_in_turn((fault){.cause = EIO});
}

static void the_disk_may_die_at_any_call(void **state) {
    (void)state;
    strike_each_in_turn((fault){.cause = EIO, .lasting = true});
}

static void the_disk_may_fill_up_at_any_call(void **state) {
    (void)state;
    strike_each_in_turn((fault){.cause = ENOSPC, .lasting = true});
}

static void any_one_call_may_be_denied(void **state) {
    (void)state;
    strike_each_in_turn((fault){.cause = EACCES});
}

static void an_interrupted_call_changes_nothing(void **state) {
    (void)state;
    strike_each_in_turn((fault){.cause = EINTR, .harmless = true});
}

static void short_reads_and_writes_change_nothing(void **state) {
    (void)state;
    strike_each_in_turn((fault){.cause = SHORT_COUNT, .lasting = true, .harmless = true});
}

#define fault_test(test) cmocka_unit_test_setup_teardown(test, job_enter_memory, leave)

int main(void) {
    const struct CMUnitTest tests[] = {
        fault_test(any_one_allocation_may_fail),
        fault_test(memory_may_run_out_for_good_at_any_allocation),
        fault_test(any_one_call_may_fail),
        fault_test(the_disk_may_die_at_any_call),
        fault_test(the_disk_may_fill_up_at_any_call),
        fault_test(any_one_call_may_be_denied),
        fault_test(an_interrupted_call_changes_nothing),
        fault_test(short_reads_and_writes_change_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
