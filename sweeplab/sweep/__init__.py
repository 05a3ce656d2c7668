"""From a sweep file to trials, the folder that holds all state, and the contract that jobs follow."""
