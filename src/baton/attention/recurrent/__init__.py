"""Back ends for layers that carry a state along a sequence: convolutions and linear recurrences."""
