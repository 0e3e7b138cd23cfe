"""The paper's modes. Start-up plugs each one in if an option asks for it."""
