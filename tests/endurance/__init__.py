"""What an always-on daemon goes through: long conversations, switches, restarts, kills and crowds.

Needs only the binary with its plugins, and pytest. `--long` runs each test at full length. $HEARTH_TEST_FLAGS adds
flags to `hearth serve`, and $HEARTH_TEST_REST is the most seconds that the soak's clients rest between requests:

    HEARTH_BIN=target/release/hearth HEARTH_TEST_FLAGS="--vram-mib 2048" pytest tests/endurance --long -s
"""
