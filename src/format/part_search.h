/* Which parts of a manifest hold the tensors that a rank's own part lacks, found with no parse. It
 * knows only the spelling that Waypost writes, so what it finds is a hint. */
#ifndef WP_FORMAT_PART_SEARCH_H
#define WP_FORMAT_PART_SEARCH_H

#include "base/table.h"
#include "format/manifest.h"

/* Lists the tree's tensors that no piece so far is named for. Free `out` whatever the result. */
wp_status wp_part_search_begin(const wp_manifest *manifest, wp_table *out, wp_error *error);
bool wp_part_search_finds(const wp_table *lacking, const char *line, const char *end);

#endif
