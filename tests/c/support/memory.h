/* Fails and counts what the library takes from the system: memory, mappings and threads. A test
 * that uses this is linked with --wrap for each of those functions. */
#ifndef WP_TESTS_MEMORY_H
#define WP_TESTS_MEMORY_H

#include <stdbool.h>

/* Asked, on any thread, about each request since the rule was set. NULL grants them all. */
void memory_set_rule(bool (*refuses)(long number));

/* How many things are taken and not yet given back. */
long memory_held(void);

#endif
