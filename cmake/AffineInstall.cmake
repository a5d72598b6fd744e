# The installed package: headers, library, and its description for find_package and pkg-config.
include(CMakePackageConfigHelpers)
set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/affine)
get_target_property(AFFINE_LIBRARY_TYPE affine TYPE)

install(TARGETS affine EXPORT affine-targets)
install(DIRECTORY include/affine TYPE INCLUDE)
install(EXPORT affine-targets NAMESPACE affine:: DESTINATION ${package_directory})
configure_file(cmake/affine-config.cmake.in affine-config.cmake @ONLY)
write_basic_package_version_file(affine-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/affine-config.cmake ${PROJECT_BINARY_DIR}/affine-config-version.cmake
  cmake/FindJansson.cmake DESTINATION ${package_directory})

# A program that links the static library must link its dependencies.
set(pc_dependencies "-pthread -lm")
if(NOT AFFINE_EMBEDS_JANSSON)
  string(PREPEND pc_dependencies "-ljansson ")
endif()
if(AFFINE_WITH_CUDA)
  string(REPLACE "CUDA::" "-l" runtime ${AFFINE_CUDA_RUNTIME})
  string(APPEND pc_dependencies " -L${CUDAToolkit_LIBRARY_DIR} ${runtime} -ldl -lrt")
endif()
if(AFFINE_LIBRARY_TYPE STREQUAL "SHARED_LIBRARY")
  # Outside the system's library directories, the dynamic loader needs a run path to find it.
  set(pc_dependencies "")
  if(NOT CMAKE_INSTALL_FULL_LIBDIR IN_LIST CMAKE_C_IMPLICIT_LINK_DIRECTORIES)
    set(pc_dependencies [[-Wl,-rpath,${libdir}]])
  endif()
endif()
# Relative to the .pc file itself, so that the package is relocatable.
file(RELATIVE_PATH pc_includedir ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/affine.pc.in affine.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/affine.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
