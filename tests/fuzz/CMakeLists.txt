file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(multiworld_fuzz ${sources})
target_link_libraries(multiworld_fuzz PRIVATE multiworld_core)
target_link_options(multiworld_fuzz PRIVATE -fsanitize=fuzzer)

# Only the core's coverage guides the search. The tests link with it too.
target_compile_options(multiworld_core PRIVATE -fsanitize=fuzzer-no-link)
target_link_options(multiworld_core INTERFACE -fsanitize=fuzzer-no-link)
