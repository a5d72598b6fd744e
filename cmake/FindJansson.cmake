# Defines Jansson::Jansson and Jansson_ARCHIVE. Debian and Ubuntu ship jansson without a CMake package.
find_path(Jansson_INCLUDE_DIR jansson.h)
find_library(Jansson_LIBRARY jansson)
get_filename_component(Jansson_LIBRARY_DIR "${Jansson_LIBRARY}" DIRECTORY)
find_library(Jansson_ARCHIVE libjansson.a PATHS ${Jansson_LIBRARY_DIR} NO_DEFAULT_PATH) # optional; the same version
mark_as_advanced(Jansson_INCLUDE_DIR Jansson_LIBRARY Jansson_ARCHIVE)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(Jansson REQUIRED_VARS Jansson_LIBRARY Jansson_INCLUDE_DIR
  REASON_FAILURE_MESSAGE "Install libjansson-dev (Debian, Ubuntu), jansson-devel (Fedora) or jansson (conda-forge).")

if(Jansson_FOUND AND NOT TARGET Jansson::Jansson)
  add_library(Jansson::Jansson UNKNOWN IMPORTED)
  set_target_properties(Jansson::Jansson PROPERTIES
    IMPORTED_LOCATION ${Jansson_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${Jansson_INCLUDE_DIR})
endif()
