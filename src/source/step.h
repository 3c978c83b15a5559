/* The step at which a job saved, as far as its file tells. */
#ifndef WP_SOURCE_STEP_H
#define WP_SOURCE_STEP_H

#include "waypost.h"

/* 0 if it does not. */
int64_t wp_reader_step(wp_reader *reader);

#endif
