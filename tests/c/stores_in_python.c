/* The stores' contract as a library that Python loads, with the extension's way to fsspec. */
#include "../../python/ext/ext.h"

int run_contract(int count, char **words);

WP_API int run_contract_on(char *url);

int run_contract_on(char *url) {
    wp_py_register_file_system();
    return run_contract(2, (char *[]){"test_stores", url});
}
