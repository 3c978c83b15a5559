/* The kernels that are chosen at run time, and the count of usable processors. */
#include "base/kernels.h"
#include "os/file.h"
#include "os/limits.h"
#include "os/parallel.h"
#include "support/test.h"

#include <limits.h>
#include <sched.h>
#include <xxhash.h>

enum { ROOM_BYTES = 70000 };

static unsigned char source[ROOM_BYTES];
static const size_t sizes[] = {0, 1, 16, 63, 64, 65, 240, 241, 1024, 4097, 65543};

static int fill_source(void **state) {
    wp_random random;
    (void)state;
    wp_random_seed(&random, 1);
    for (size_t i = 0; i < sizeof source; i++) {
        source[i] = (unsigned char)wp_random_next(&random);
    }
    return 0;
}

static void every_kernel_hashes_as_the_system_library_does(void **state) {
    (void)state;
    assert_non_null(wp_kernels_get(0));
    for (size_t k = 0; wp_kernels_get(k); k++) {
        for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
            XXH128_canonical_t expected;
            XXH128_canonicalFromHash(&expected, XXH3_128bits(source + i, sizes[i]));
            wp_hash hash = wp_kernels_get(k)->hash(source + i, sizes[i]);
            assert_memory_equal(hash.bytes, expected.digest, sizeof hash.bytes);
            hash = wp_kernels_get(k)->hash_and_sum(source + i, sizes[i], 1, 1, &(uint64_t){0});
            assert_memory_equal(hash.bytes, expected.digest, sizeof hash.bytes);
        }
    }
}

static void every_kernel_copies_exactly_its_range_at_any_alignment(void **state) {
    static unsigned char got[ROOM_BYTES];
    static unsigned char expected[ROOM_BYTES];
    (void)state;
    for (size_t k = 0; wp_kernels_get(k); k++) {
        for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
            for (size_t shift = 0; shift < 70; shift += 7) {
                memset(got, 0, sizeof got);
                memset(expected, 0, sizeof expected);
                memcpy(expected + shift, source + 3, sizes[i]);
                wp_kernels_get(k)->stream(got + shift, source + 3, sizes[i]);
                assert_memory_equal(got, expected, sizeof got);
            }
        }
    }
}

static void put(const char *folder, const char *name, const char *text) {
    wp_path path;
    assert_ok(wp_folder_ensure(folder, &test_error));
    assert_ok(wp_path_join(&path, folder, name, &test_error));
    assert_ok(wp_file_store(path.text, text, strlen(text), &test_error));
}

static void the_tightest_cgroup_quota_counts_rounded_up(void **state) {
    (void)state;
    put(".", "unified", "0::/jobs/mine\n");
    put("groups/jobs/mine", "cpu.max", "max 100000\n");
    assert_int_equal(wp_cpus_quota("unified", "groups"), INT_MAX);
    put("groups/jobs", "cpu.max", "250000 100000\n");
    assert_int_equal(wp_cpus_quota("unified", "groups"), 3);

    put(".", "split", "4:memory:/job\n2:cpu,cpuacct:/job\n");
    put("groups/cpu,cpuacct/job", "cpu.cfs_quota_us", "200000\n");
    put("groups/cpu,cpuacct/job", "cpu.cfs_period_us", "100000\n");
    put("groups/cpu,cpuacct", "cpu.cfs_quota_us", "-1\n");
    assert_int_equal(wp_cpus_quota("split", "groups"), 2);
    assert_int_equal(wp_cpus_quota("absent", "groups"), INT_MAX);
}

static void a_cgroups_free_memory_counts_cached_files_and_its_parents(void **state) {
    (void)state;
    put(".", "unified", "0::/jobs/mine\n");
    put("groups/jobs/mine", "memory.max", "max\n");
    assert_int_equal(wp_memory_free_in_cgroups("unified", "groups"), UINT64_MAX);
    put("groups/jobs", "memory.max", "1000\n");
    put("groups/jobs", "memory.current", "900\n");
    put("groups/jobs", "memory.stat", "anon 600\ninactive_file 200\nactive_file 50\n");
    assert_int_equal(wp_memory_free_in_cgroups("unified", "groups"), 350);

    put(".", "split", "4:memory:/job\n2:cpu,cpuacct:/job\n");
    put("groups/memory/job", "memory.limit_in_bytes", "2000\n");
    put("groups/memory/job", "memory.usage_in_bytes", "1500\n");
    put("groups/memory/job", "memory.stat", "cache 9\nactive_file 1\ntotal_active_file 100\n");
    put("groups/memory", "memory.limit_in_bytes", "9223372036854771712\n");
    assert_int_equal(wp_memory_free_in_cgroups("split", "groups"), 600);
}

static void copies_use_no_more_threads_than_the_affinity_mask_allows(void **state) {
    cpu_set_t before;
    cpu_set_t one;
    (void)state;
    assert_int_equal(sched_getaffinity(0, sizeof before, &before), 0);
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    int threads = wp_threads_for_memory(NULL);
    assert_int_equal(sched_setaffinity(0, sizeof before, &before), 0);
    assert_int_equal(threads, 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_kernel_hashes_as_the_system_library_does),
        cmocka_unit_test(every_kernel_copies_exactly_its_range_at_any_alignment),
        test_in_scratch(a_cgroups_free_memory_counts_cached_files_and_its_parents),
        test_in_scratch(the_tightest_cgroup_quota_counts_rounded_up),
        cmocka_unit_test(copies_use_no_more_threads_than_the_affinity_mask_allows),
    };
    return cmocka_run_group_tests(tests, fill_source, NULL);
}
