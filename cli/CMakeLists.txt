file(GLOB_RECURSE command_sources CONFIGURE_DEPENDS *.c)
add_executable(waypost_command EXCLUDE_FROM_ALL ${command_sources})
target_include_directories(waypost_command PRIVATE .)
target_link_libraries(waypost_command PRIVATE waypost_static PkgConfig::jansson PkgConfig::libxxhash m)
set_target_properties(waypost_command PROPERTIES
  OUTPUT_NAME waypost RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

set(listed "")
foreach(name ls show verify diff prune pin unpin convert match check push pull help manual completion)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${name}.c OR
     (name STREQUAL unpin AND EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/pin.c))
    string(APPEND listed "&cli_${name}_command,\n")
  endif()
endforeach()
file(CONFIGURE OUTPUT commands.inc CONTENT "${listed}")
target_include_directories(waypost_command PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
