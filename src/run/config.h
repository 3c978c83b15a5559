/* What is settled when a run opens. Any thread may read it. */
#ifndef WP_RUN_CONFIG_H
#define WP_RUN_CONFIG_H

#include "os/parallel.h"
#include "run/inbox.h"
#include "run/journal.h"
#include "run/listener.h"
#include "run/mirror.h"
#include "run/probe.h"
#include "run/share_uploader.h"

typedef struct wp_config {
    const char *directory;
    wp_run_options options;
    wp_keep keep;
    wp_io io;
    wp_state state; /* its functions are for the caller's thread */
    wp_group group; /* likewise */
    int ranks_on_this_machine;
    bool is_spread;    /* the folder holds only this node's part of each checkpoint */
    bool keeps_folder; /* this rank locks and changes it: rank 0, or each node's keeper */
    /* Any thread may use these. */
    wp_inbox *inbox;
    wp_probe *probe;
    wp_share_uploader *share_uploader; /* on the other ranks, if there is a mirror */
                                       /* On rank 0 only, but that every keeper has a listener. */
    wp_mirror *mirror;
    wp_journal *journal;
    wp_listener *listener;
} wp_config;

static inline bool wp_config_leads(const wp_config *config) {
    return config->group.rank == 0;
}

static inline int64_t wp_config_steady_ns(const wp_config *config) {
    return config->options.clock_ns ? config->options.clock_ns(config->options.context)
                                    : wp_clock_steady_ns();
}

/* Hands the waiting messages to the user. On the caller's thread only. */
static inline void wp_config_deliver(const wp_config *config) {
    wp_inbox_deliver(config->inbox, config->options.on_message, config->options.context);
}

#endif
