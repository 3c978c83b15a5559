/* Ranks as threads of one process, joined by a wp_group. */
#ifndef WP_TESTS_TEAM_H
#define WP_TESTS_TEAM_H

#include "waypost.h"

enum { TEAM_MAX = 8 };

typedef struct team_member {
    int rank;
    int size;
    wp_group group;
    long gathers;
    long votes;
    /* cmocka's checks work on the main thread only, so a rank leaves its outcome here. */
    wp_status status;
    wp_error error;
} team_member;

extern team_member team[TEAM_MAX];

/* Runs `body` on `size` ranks and waits for all. A rank that has returned counts as dead: a
 * collective that still needs it fails with WP_TIMEOUT, as one over sockets would. */
void team_run(int size, wp_status (*body)(team_member *self));

#endif
