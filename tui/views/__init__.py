"""The six views. Each lays out panels for the room that it has."""
