/* A model in several safetensors or torch files, as Hugging Face writes it: an index in JSON whose
 * "weight_map" gives the file of each tensor. */
#ifndef WP_SOURCE_SHARDS_H
#define WP_SOURCE_SHARDS_H

#include "source/source.h"

wp_status wp_shards_open(const char *index_path, wp_source **out, wp_error *error);

#endif
