find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule)

file(GLOB extension_sources CONFIGURE_DEPENDS ext/*.c)
Python_add_library(_native MODULE USE_SABI 3.11 WITH_SOABI ${extension_sources})
target_link_libraries(_native PRIVATE waypost_static)
# Keeps this copy of the library apart from any libwaypost.so in the same process.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)

if(SKBUILD)
  install(TARGETS _native DESTINATION waypost)
  install(TARGETS waypost_command DESTINATION ${SKBUILD_SCRIPTS_DIR})
else()
  # A development build is imported from the source tree.
  set_target_properties(_native PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/waypost)
endif()
