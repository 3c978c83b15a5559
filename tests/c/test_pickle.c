/* What only the tree shows of a pickle: Python loads a record as a plain dict. */
#include "source/formats.h"
#include "source/source.h"

#include "os/file.h"
#include "support/test.h"

#include <string.h>

static wp_source *open_pickle(const char *pickle) {
    wp_source *source = NULL;
    assert_ok(wp_file_store("values.pkl", pickle, strlen(pickle), &test_error));
    assert_ok(wp_source_open("values.pkl", &wp_pickle_format, &source, &test_error));
    return source;
}

static void a_record_names_its_class(void **state) {
    (void)state;
    static const char *const classes[] = {
        "posix.mkdir",           "builtins.object",      "nets.Net",     "old.Class",
        "copyreg.extension_240", "pickle.persistent_id", "pickle.cycle",
    };
    wp_source *source = open_pickle("(lp1\n("
                                    "cposix\nmkdir\n(Vmade\ntR"
                                    "c__builtin__\nobject\n"
                                    "ccopy_reg\n_reconstructor\n(cnets\nNet\nNNtR"
                                    "(iold\nClass\n"
                                    "\x82\xf0)\x81"
                                    "Pelsewhere\n"
                                    "g1\ne.");
    assert_string_equal(source->format, "pickle");
    assert_int_equal(wp_node_count(source->tree), sizeof classes / sizeof *classes);
    for (size_t i = 0; i < wp_node_count(source->tree); i++) {
        const wp_node *record = wp_node_child(source->tree, i);
        assert_string_equal(wp_node_tag(record), "record");
        assert_string_equal(wp_node_data(wp_node_detail(record), NULL), classes[i]);
    }
    source->close(source);
}

static void a_pickle_that_names_mxnet_is_a_states_file(void **state) {
    (void)state;
    wp_source *source = open_pickle("}cmxnet.optimizer\nSGD\n)\x81\x86.");
    assert_string_equal(source->format, "mxnet-states");
    source->close(source);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        test_in_scratch(a_record_names_its_class),
        test_in_scratch(a_pickle_that_names_mxnet_is_a_states_file),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
