/* The words in a name such as "val_top1Acc". */
#ifndef WP_POLICY_WORDS_H
#define WP_POLICY_WORDS_H

#include <stdbool.h>

/* `words` has a space before and after each. Case does not count, nor do digits at a word's end. */
bool wp_name_has_word(const char *name, const char *words);

#endif
