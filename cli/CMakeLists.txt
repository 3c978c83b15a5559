file(GLOB_RECURSE command_sources CONFIGURE_DEPENDS *.c)
add_executable(waypost_command ${command_sources})
target_include_directories(waypost_command PRIVATE .)
target_link_libraries(waypost_command PRIVATE waypost_static PkgConfig::jansson PkgConfig::libxxhash m)
set_target_properties(waypost_command PROPERTIES
  OUTPUT_NAME waypost RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
