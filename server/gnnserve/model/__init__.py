"""The user's model: building it, binding its inputs, running it, and hooking its layers."""
