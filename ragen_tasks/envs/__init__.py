"""The built-in environments. Each folder has its rules, its task and its teacher."""
