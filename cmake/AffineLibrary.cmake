# The target affine::affine, made of affine_objects and a private copy of jansson.
#
# With a shared jansson, a program's own json_string or json_object would replace the one that affine calls, and its
# json_set_alloc_funcs would redirect affine's allocations. With the archive, names such as hashtable_init would collide.

# Sets `result` to whether jansson's archive exists and is position-independent.
function(affine_check_jansson_archive result)
  include(CheckCSourceCompiles)
  set(CMAKE_REQUIRED_INCLUDES ${Jansson_INCLUDE_DIR})
  set(CMAKE_REQUIRED_LIBRARIES ${Jansson_ARCHIVE})
  set(CMAKE_REQUIRED_FLAGS -fPIC)
  set(CMAKE_REQUIRED_LINK_OPTIONS -shared LINKER:-z,text LINKER:--exclude-libs,ALL)
  set(CMAKE_TRY_COMPILE_TARGET_TYPE EXECUTABLE)
  if(Jansson_ARCHIVE)
    check_c_source_compiles([[
      #include <jansson.h>
      int main(void) { return (int)json_dumpb(json_pack("{}"), 0, 0, 0); }]] ${result})
  endif()
endfunction()

# Links the library's objects and jansson into one object, in which jansson's symbols are local.
function(affine_prelink_jansson output)
  execute_process(COMMAND ${CMAKE_NM} -P -g --defined-only ${Jansson_ARCHIVE}
    OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "\n[A-Za-z0-9_]+ " symbols "${symbols}")
  string(REGEX REPLACE "[; ]" "" symbols "${symbols}")
  file(CONFIGURE OUTPUT jansson-symbols.txt CONTENT "${symbols}\n")
  add_custom_command(OUTPUT ${output}
    COMMAND ${CMAKE_LINKER} -r -o ${output} $<TARGET_OBJECTS:affine_objects> ${Jansson_ARCHIVE}
    COMMAND ${CMAKE_OBJCOPY} --localize-symbols=jansson-symbols.txt ${output}
    DEPENDS affine_objects $<TARGET_OBJECTS:affine_objects> ${Jansson_ARCHIVE} COMMAND_EXPAND_LISTS VERBATIM)
endfunction()

affine_check_jansson_archive(AFFINE_EMBEDS_JANSSON)
if(NOT AFFINE_EMBEDS_JANSSON)
  message(WARNING "affine: no position-independent libjansson.a (set Jansson_ARCHIVE). affine will share the program's "
    "jansson, so the program must not define json_* functions of its own.")
  add_library(affine $<TARGET_OBJECTS:affine_objects>)
  target_link_libraries(affine PRIVATE Jansson::Jansson)
elseif(BUILD_SHARED_LIBS)
  add_library(affine $<TARGET_OBJECTS:affine_objects>)
  target_link_libraries(affine PRIVATE ${Jansson_ARCHIVE}) # The version script makes its symbols local.
else()
  set(prelinked_object ${CMAKE_CURRENT_BINARY_DIR}/affine-$<CONFIG>.o)
  affine_prelink_jansson(${prelinked_object})
  add_library(affine ${prelinked_object})
endif()

add_library(affine::affine ALIAS affine)
target_include_directories(affine PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(affine PRIVATE ${affine_dependencies})
# Option structs may grow, so until 1.0 every minor version has its own soname.
set_target_properties(affine PROPERTIES LINKER_LANGUAGE C VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
# nodelete: idle worker threads would crash if dlclose unmapped their code.
target_link_options(affine PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/affine.map LINKER:-z,nodelete)
