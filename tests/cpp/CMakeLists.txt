include(${PROJECT_SOURCE_DIR}/third_party/GoogleTest.cmake)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(multiworld_tests ${sources})
target_link_libraries(multiworld_tests PRIVATE multiworld_core GTest::gtest_main)

# GoogleTest's headers and the optimiser take most of the compile time, so the tests are compiled in
# two units, and only the simulation, which runs for long, is fully optimised.
set_target_properties(multiworld_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 12)
set_source_files_properties(simulation.cc PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O2>)
target_compile_options(multiworld_tests PRIVATE $<$<CONFIG:Release>:-O1>)

enable_testing()
add_test(NAME multiworld_tests COMMAND multiworld_tests)
