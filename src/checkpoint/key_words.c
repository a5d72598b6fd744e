#include "checkpoint/key_words.h"

const char *const affine_weight_words[] = {"weight", "kernel", "w", "weights", NULL};

static bool is_separator(char character)
{
    return character == '.' || character == '/';
}

affine_text affine_get_leaf(affine_text key)
{
    size_t start = key.length;
    while (start > 0 && !is_separator(key.data[start - 1]))
        start--;
    return affine_get_tail(key, start);
}

affine_text affine_get_module(affine_text key)
{
    const size_t leaf_start = key.length - affine_get_leaf(key).length;
    return affine_get_head(key, leaf_start > 0 ? leaf_start - 1 : 0);
}

affine_text affine_get_first_component(affine_text key)
{
    size_t length = 0;
    while (length < key.length && !is_separator(key.data[length]))
        length++;
    return affine_get_head(key, length);
}

bool affine_is_under(affine_text key, affine_text name)
{
    return affine_compare_prefix(AFFINE_KEY(name), key) == 0 &&
           (key.length == name.length || is_separator(key.data[name.length]) || key.data[name.length] == '_');
}

/* The functions of <ctype.h> depend on the host program's locale. */
static bool is_uppercase(char character)
{
    return character >= 'A' && character <= 'Z';
}

char affine_to_lowercase(char character)
{
    return (char)(is_uppercase(character) ? character - 'A' + 'a' : character);
}

bool affine_is_one_of(affine_text text, const char *const *strings)
{
    while (*strings && !affine_text_equals(text, *strings))
        strings++;
    return *strings != NULL;
}

static bool is_letter(char character)
{
    return affine_to_lowercase(character) >= 'a' && affine_to_lowercase(character) <= 'z';
}

static bool is_listed(affine_text word, const char *const *words)
{
    for (; *words; words++) {
        size_t i = 0;
        while (i < word.length && affine_to_lowercase(word.data[i]) == (*words)[i])
            i++;
        if (i == word.length && (*words)[i] == '\0')
            return true;
    }
    return false;
}

/* Returns the last word of `text` that is in `words`, or empty text. */
static affine_text find_last_word(affine_text text, const char *const *words)
{
    for (size_t end = text.length; end > 0;) {
        size_t start = end - 1;
        if (is_letter(text.data[start])) {
            while (start > 0 && is_letter(text.data[start - 1]) &&
                   (!is_uppercase(text.data[start]) || is_uppercase(text.data[start - 1])))
                start--;
            const affine_text word = {text.data + start, end - start};
            if (is_listed(word, words))
                return word;
        }
        end = start;
    }
    return affine_get_head(text, 0);
}

bool affine_has_word(affine_text text, const char *const *words)
{
    return find_last_word(text, words).length > 0;
}

bool affine_match_leaf_word(affine_text key, const char *const *words, affine_word_match *match)
{
    const affine_text word = find_last_word(affine_get_leaf(key), words);
    const size_t start = (size_t)(word.data - key.data);
    *match = (affine_word_match){affine_get_head(key, start), word, affine_get_tail(key, start + word.length)};
    return word.length > 0;
}
