/* The inside of a match. It knows two lists of names and no reader. */
#ifndef WP_NAMES_MATCH_H
#define WP_NAMES_MATCH_H

#include "names/rules.h"

typedef struct wp_side {
    const char *label;
    const wp_node *tree;            /* NULL for a match with no target */
    const wp_entry *const *entries; /* by wp_node_entry */
    size_t count;
    const wp_node *generators; /* these branches take no part, and may be NULL */
    const wp_node *attributes;
} wp_side;

typedef struct wp_move {
    wp_pair pair;         /* first, so that any pair is a move too */
    const wp_entry *from; /* NULL unless the source is a tensor */
    const wp_entry *to;   /* NULL unless the target is a tensor */
    const wp_clause *by[WP_EFFECTS];
} wp_move;

struct wp_match {
    wp_side source;
    wp_side target;
    const wp_rules *rules; /* never NULL */
    wp_resolver resolver;
    const wp_node *branch; /* the subtree's node, if it has one */
    size_t prefix_bytes;   /* what the subtree takes off each name */
    wp_move *moves;        /* the source's in its order, then the target's that have no source */
    size_t count;
    size_t capacity;
    size_t tally[WP_MISMATCHED + 1];
    bool
        for_writing; /* there is no target, yet names must be distinct and casts name their dtype */
    wp_reader *reader; /* for whoever carries the match out */
    wp_arena arena;
};

/* Works the moves out, and borrows what the sides point to. Free `match` whatever the result.
 * Clauses that matched nothing are no error yet. */
wp_status wp_match_build(wp_match *match, const wp_side *source, const wp_side *target,
                         const wp_rules *rules, wp_error *error);
void wp_match_clear(wp_match *match);

/* Refuses the first rule or filter that came to nothing, with the likely reason. */
wp_status wp_match_check_rules(wp_match *match, wp_error *error);

/* Whether a tensor can fill another once its axes, unless NULL, are put in this order. */
bool wp_entry_fits(const wp_entry *from, const uint8_t *axes, const wp_entry *to);

#endif
