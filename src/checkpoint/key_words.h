/* Splits keys into modules and words. In "h.0.attn.in_proj_weight" the module is "h.0.attn", the leaf is
 * "in_proj_weight", and the leaf's words are "in", "proj" and "weight". */
#ifndef AFFINE_CHECKPOINT_KEY_WORDS_H
#define AFFINE_CHECKPOINT_KEY_WORDS_H

#include "checkpoint/key.h"

/* A NULL-terminated list. */
#define AFFINE_WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})

extern const char *const affine_weight_words[];

/* Text that is split around one word. */
typedef struct {
    affine_text before, word, after;
} affine_word_match;

/* Modules are separated by '.', or by '/' in Keras and Flax. */
affine_text affine_get_module(affine_text key);
affine_text affine_get_leaf(affine_text key);
affine_text affine_get_first_component(affine_text key);
/* Whether `key` is `name`, or continues it after '.', '/' or '_'. */
bool affine_is_under(affine_text key, affine_text name);

/* Whether `text` equals an element of the NULL-terminated list. */
bool affine_is_one_of(affine_text text, const char *const *strings);
/* Converts ASCII letters, whatever the locale. */
char affine_to_lowercase(char character);
/* Whether a word of `text` is in `words`, ignoring case. A word is a run of letters, split also where camelCase is. */
bool affine_has_word(affine_text text, const char *const *words);
/* Splits `key` around the last word of its leaf that is in `words`. */
bool affine_match_leaf_word(affine_text key, const char *const *words, affine_word_match *match);

#endif
