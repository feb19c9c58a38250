# Puts libstdc++ before torch's libraries when the wheel's extension is linked.
#
# Those libraries happen to export the newer functions of libstdc++ that they use themselves. Another
# build of the same torch release may export others, so the extension must not rely on them.
link_libraries(stdc++)
