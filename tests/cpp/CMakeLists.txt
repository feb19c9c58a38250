include(${PROJECT_SOURCE_DIR}/third_party/GoogleTest.cmake)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(multiworld_tests ${sources})
target_link_libraries(multiworld_tests PRIVATE multiworld_core GTest::gtest_main)

enable_testing()
add_test(NAME multiworld_tests COMMAND multiworld_tests)
