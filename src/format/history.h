/* What a whole journal says: every event, and the steps of the live line. */
#ifndef WP_FORMAT_HISTORY_H
#define WP_FORMAT_HISTORY_H

#include "base/buffer.h"

/* It takes over `journal`, even when it fails. `label` stands for the path in messages. */
wp_status wp_history_parse(wp_buffer *journal, const char *label, wp_history **out,
                           wp_error *error);

#endif
