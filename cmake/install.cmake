# What `make install` puts in place. Nothing records the prefix, so the result can be moved.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(generated ${PROJECT_BINARY_DIR}/package)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/waypost)

install(DIRECTORY include/ TYPE INCLUDE FILES_MATCHING PATTERN *.h)

# Two export files, so that users of the shared library need none of its dependencies' headers.
set_target_properties(waypost_shared PROPERTIES EXPORT_NAME waypost)
set_target_properties(waypost_static PROPERTIES EXPORT_NAME static)
foreach(kind shared static)
  install(TARGETS waypost_${kind} EXPORT waypost-${kind}
    INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(EXPORT waypost-${kind} NAMESPACE waypost:: DESTINATION ${package_folder})
endforeach()
configure_file(cmake/waypost-config.cmake.in ${generated}/waypost-config.cmake @ONLY)
write_basic_package_version_file(${generated}/waypost-config-version.cmake
  COMPATIBILITY SameMajorVersion)
install(FILES ${generated}/waypost-config.cmake ${generated}/waypost-config-version.cmake
  DESTINATION ${package_folder})

set(private_libraries "")
foreach(module ${modules})
  list(JOIN ${module}_LDFLAGS " " flags)
  string(APPEND private_libraries "${flags} ")
endforeach()
file(RELATIVE_PATH include_from_library
  ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/waypost.pc.in ${generated}/waypost.pc @ONLY)
install(FILES ${generated}/waypost.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

# Installs what the command prints for `arguments`, so that it cannot drift from the command.
function(install_printed arguments folder name)
  install(CODE "execute_process(COMMAND \"$<TARGET_FILE:waypost_command>\" ${arguments}
    OUTPUT_FILE \"${generated}/${name}\" COMMAND_ERROR_IS_FATAL ANY)")
  install(FILES ${generated}/${name} DESTINATION ${folder})
endfunction()

install(TARGETS waypost_command)
install_printed("manual" ${CMAKE_INSTALL_MANDIR}/man1 waypost.1)
install_printed("completion bash" ${CMAKE_INSTALL_DATADIR}/bash-completion/completions waypost)
install_printed("completion zsh" ${CMAKE_INSTALL_DATADIR}/zsh/site-functions _waypost)
