/* The version of these headers. affine_version() returns the version of the loaded library. */
#ifndef AFFINE_VERSION_H
#define AFFINE_VERSION_H

#define AFFINE_VERSION_MAJOR 0
#define AFFINE_VERSION_MINOR 2
#define AFFINE_VERSION_PATCH 0

#define AFFINE_QUOTE_(major, minor, patch) #major "." #minor "." #patch
#define AFFINE_VERSION_TEXT_(major, minor, patch) AFFINE_QUOTE_(major, minor, patch)
#define AFFINE_VERSION_STRING AFFINE_VERSION_TEXT_(AFFINE_VERSION_MAJOR, AFFINE_VERSION_MINOR, AFFINE_VERSION_PATCH)

#endif
