/* File systems that are full, read-only or short of features. */
#include "support/job.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <unistd.h>

/* ---- Real mounts, which only a child of the test can see ------------------------------------- */

/* Only a mount point can be made private, and in a chroot "/" need not be one. */
static void make_this_mount_private(void) {
    char path[4096];
    assert_non_null(getcwd(path, sizeof path));
    while (mount(NULL, path[0] ? path : "/", NULL, MS_PRIVATE, NULL) != 0) {
        assert_true(errno == EINVAL && path[0]);
        *strrchr(path, '/') = '\0';
    }
}

static void mount_small_disk(const char *limits) {
    const char *user = text_of("0 %u 1", getuid());
    const char *group = text_of("0 %u 1", getgid());
    if (unshare(CLONE_NEWNS) != 0) {
        if (unshare(CLONE_NEWUSER | CLONE_NEWNS) != 0) {
            fail_msg("This test needs a mount namespace of its own: %s.", strerror(errno));
        }
        put_text_file("/proc/self/setgroups", "deny");
        put_text_file("/proc/self/uid_map", user);
        put_text_file("/proc/self/gid_map", group);
    }
    make_this_mount_private();
    assert_return_code(mkdir("disk", 0777), errno);
    assert_return_code(mount("tmpfs", "disk", "tmpfs", 0, limits), errno);
    assert_return_code(chdir("disk"), errno);
}

static off_t fill_disk(void) {
    static const char page[4096];
    int fd = open("filler", O_WRONLY | O_CREAT, 0666);
    while (write(fd, page, sizeof page) > 0) {
    }
    assert_int_equal(errno, ENOSPC);
    close(fd);
    return path_facts("filler").st_size;
}

static void assert_only_the_first_is_left(wp_status status) {
    assert_fails(status, WP_STORAGE, strerror(ENOSPC));
    assert_contains(test_error.message, "run/");
    assert_string_equal(job_steps(), "1");
    assert_ok(job_verify_all());
    assert_int_equal(job_litter(), 0);
}

/* Room comes back a page at a time, so that the save runs out of it at each of its files. */
static void run_out_of_space(void) {
    mount_small_disk("size=256k");
    job.keep.last = 1;
    job_train_to(1);
    off_t filler = fill_disk();
    assert_ok(job_open());
    int failures = 0;
    for (wp_status status = job_step_and_wait(); status != WP_OK; status = job_step_and_wait()) {
        assert_only_the_first_is_left(status);
        assert_int_equal(truncate("filler", filler - 4096L * ++failures), 0);
    }
    assert_true(failures >= 3);
    assert_ok(job_close());
    assert_int_equal(job_resumed_step(), failures + 2);
}

static void a_full_disk_harms_nothing_and_saving_goes_on_once_there_is_room(void **state) {
    (void)state;
    assert_int_equal(child_run(run_out_of_space), 0);
}

static void run_out_of_inodes(void) {
    mount_small_disk("nr_inodes=20");
    job.keep.last = 1;
    job_train_to(1);
    int fillers = 0;
    while (mkdir(text_of("%d", fillers), 0777) == 0) {
        fillers++;
    }
    assert_ok(job_open());
    for (wp_status status = job_step_and_wait(); status != WP_OK; status = job_step_and_wait()) {
        assert_only_the_first_is_left(status);
        assert_int_equal(rmdir(text_of("%d", --fillers)), 0);
    }
    assert_ok(job_close());
    assert_true(job_resumed_step() > 3);
}

static void a_disk_with_no_inodes_left_harms_nothing(void **state) {
    (void)state;
    assert_int_equal(child_run(run_out_of_inodes), 0);
}

/* The disk holds two checkpoints, and not three. */
static void fill_up_with_checkpoints(void) {
    mount_small_disk("size=2800k");
    job.has_frozen = job.options.never_link = true;
    job_train_to(2);
    assert_ok(job_open());
    assert_fails(job_step_and_wait(), WP_STORAGE, "keep fewer");
    assert_ok(job_abandon());
    assert_string_equal(job_steps(), "1 2");

    job.keep.last = 2;
    job_train_to(6);
    assert_string_equal(job_steps(), "5 6");

    assert_ok(wp_checkpoint_pin(job_checkpoint(5), true, &test_error));
    job.keep.last = 1;
    assert_ok(job_open());
    assert_fails(job_step_and_wait(), WP_STORAGE, strerror(ENOSPC));
    assert_ok(job_abandon());
    assert_string_equal(job_steps(), "5 6");
    assert_ok(job_verify_all());
}

static void the_rules_run_before_a_save_that_would_not_fit_but_spare_the_newest(void **state) {
    (void)state;
    assert_int_equal(child_run(fill_up_with_checkpoints), 0);
}

/* The disk holds the frozen file twice, and a few checkpoints besides. */
static void run_short_of_room_for_copies(void) {
    mount_small_disk("size=2140k");
    job.has_frozen = true;
    job_train_to(2);
    assert_int_equal(path_facts(job_data_file(job_checkpoint(2), true)).st_nlink, 1);
    job_train_to(12);
    assert_int_equal(path_facts(job_data_file(job_checkpoint(12), true)).st_nlink, 12);
    assert_contains(job.log, "only once");

    job.supplies_frozen = true;
    flip_bits(job_data_file(job_checkpoint(12), true), -1, 1);
    job_train_to(13);
    assert_ok(job_verify_all());
}

static void a_spare_gives_way_to_a_save_and_healing_needs_no_room(void **state) {
    (void)state;
    assert_int_equal(child_run(run_short_of_room_for_copies), 0);
}

static void prune_when_full(void) {
    wp_listing *listing = NULL;
    mount_small_disk("size=256k");
    job_train_to(3);
    fill_disk();
    job.keep.last = 1;
    assert_ok(wp_prune("run", &job.keep, false, NULL, &listing, &test_error));
    wp_listing_free(listing);
    job_train_to(4);
    assert_string_equal(job_steps(), "4");
}

static void pruning_works_on_a_full_disk(void **state) {
    (void)state;
    assert_int_equal(child_run(prune_when_full), 0);
}

static void use_read_only(void) {
    wp_listing *listing = NULL;
    mount_small_disk("size=256k");
    job_train_to(3);
    flip_bits(job_file(1, JOB_DATA), -1, 1);
    assert_return_code(mount(NULL, ".", NULL, MS_REMOUNT | MS_BIND | MS_RDONLY, NULL), errno);

    assert_string_equal(job_steps(), "1 2 3");
    assert_ok(job_verify("run"));
    assert_fails(job_verify(job_checkpoint(1)), WP_CORRUPT, JOB_DATA);
    job.keep.last = 1;
    assert_ok(wp_prune("run", &job.keep, true, NULL, &listing, &test_error));
    wp_listing_free(listing);
    assert_fails(wp_checkpoint_pin("run", true, &test_error), WP_STORAGE, strerror(EROFS));
    assert_fails(job_open(), WP_STORAGE, strerror(EROFS));
}

static void a_read_only_run_can_be_read_and_refuses_a_writer_at_once(void **state) {
    (void)state;
    assert_int_equal(child_run(use_read_only), 0);
}

/* ---- Missing features, through the seam ------------------------------------------------------ */

static _Atomic int refusals;

static int refuse(int number) {
    refusals++;
    return number;
}

static int no_direct_mode(disk_call *call) {
    return call->kind == DISK_DIRECT ? refuse(EINVAL) : 0;
}

static int no_direct_transfers(disk_call *call) {
    bool transfers = call->kind == DISK_READ || call->kind == DISK_WRITE;
    return transfers && (fcntl(call->fd, F_GETFL) & O_DIRECT) ? refuse(EINVAL) : 0;
}

static int no_allocation(disk_call *call) {
    return call->kind == DISK_ALLOCATE ? refuse(EOPNOTSUPP) : 0;
}

static int no_links(disk_call *call) {
    return call->kind == DISK_LINK ? refuse(EPERM) : 0;
}

static int no_locks(disk_call *call) {
    return call->kind == DISK_LOCK ? refuse(ENOLCK) : 0;
}

static int no_rename_flags(disk_call *call) {
    return call->kind == DISK_RENAME && call->flags ? refuse(EINVAL) : 0;
}

static int no_folder_sync(disk_call *call) {
    struct stat facts;
    bool syncs = call->kind == DISK_SYNC && fstat(call->fd, &facts) == 0;
    return syncs && S_ISDIR(facts.st_mode) ? refuse(EINVAL) : 0;
}

static int none_of_them(disk_call *call);

static const disk_rule lacks[] = {
    no_direct_mode, no_direct_transfers, no_allocation,  no_links,
    no_locks,       no_rename_flags,     no_folder_sync, none_of_them};

static int none_of_them(disk_call *call) {
    int number = 0;
    for (size_t i = 0; number == 0 && lacks[i] != none_of_them; i++) {
        number = lacks[i](call);
    }
    return number;
}

static void everything_works_without_each_optional_feature(void **state) {
    (void)state;
    job.has_frozen = true;
    job.keep.last = 2;
    for (size_t i = 0; i < sizeof lacks / sizeof *lacks; i++) {
        int64_t version = 0;
        remove_tree("run");
        refusals = 0;
        disk_set_rule(lacks[i]);
        job_train_to(2);
        assert_ok(wp_checkpoint_pin("run", true, &test_error));
        job_train_to(5);
        assert_string_equal(job_steps(), "2 4 5");
        assert_ok(job_verify_all());
        assert_int_equal(job_resumed_step(), 5);
        assert_int_equal(job_litter(), 0);

        assert_ok(job_save_to("best", 1));
        assert_ok(job_save_to("best", 2));
        assert_ok(job_load_from("best", &version));
        assert_int_equal(version, 2);
        assert_true(refusals > 0);
    }
}

static void without_locks_the_later_writer_takes_over(void **state) {
    (void)state;
    job_train_to(1);
    assert_ok(job_open());
    wp_run *first = job.run;
    disk_hold(DISK_SYNC);
    assert_ok(job_step());
    disk_wait_until_held();

    disk_set_rule(no_locks);
    job.options.blocking = true;
    assert_ok(job_open());
    assert_contains(job.log, "lock");
    assert_int_equal(job.warnings, 1);
    assert_ok(job_step());
    assert_ok(job_close());

    disk_release();
    assert_fails(wp_run_abandon(first, &test_error), WP_LOCKED, "000003-step-2");
    assert_string_equal(job_steps(), "1 2");
    assert_int_equal(job_litter(), 0);
    assert_ok(job_verify_all());
}

int main(void) {
    const struct CMUnitTest tests[] = {
        job_test(a_full_disk_harms_nothing_and_saving_goes_on_once_there_is_room),
        job_test(a_disk_with_no_inodes_left_harms_nothing),
        job_test(the_rules_run_before_a_save_that_would_not_fit_but_spare_the_newest),
        job_test(a_spare_gives_way_to_a_save_and_healing_needs_no_room),
        job_test(pruning_works_on_a_full_disk),
        job_test(a_read_only_run_can_be_read_and_refuses_a_writer_at_once),
        job_test_on_disk(everything_works_without_each_optional_feature),
        job_test(without_locks_the_later_writer_takes_over),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
