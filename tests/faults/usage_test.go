package faults

// What a node's process holds, and whether that stays flat.

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"testing"
	"time"
)

const (
	// Mapped pages of database files are left out: they grow with the data, and the kernel can take them back.
	memory      = "KiB of anonymous memory"
	descriptors = "descriptors"
)

type gauge struct {
	name string
	// What it may gain, on top of a tenth, and still be flat.
	slack int
	read  func(n *node, process string) (int, error)
}

var gauges = []gauge{
	{memory, 4096, statusField("RssAnon")},
	{descriptors, 4, func(_ *node, process string) (int, error) {
		open, err := os.ReadDir(process + "/fd")
		return len(open), err
	}},
	// The backup starts and ends a dozen threads as it needs them, each with its mappings.
	{"threads", 12, statusField("Threads")},
	{"mappings", 48, func(_ *node, process string) (int, error) {
		maps, err := os.ReadFile(process + "/maps")
		return bytes.Count(maps, []byte("\n")), err
	}},
	{"log segments and staged files", 8, func(n *node, _ string) (int, error) {
		files, err := filepath.Glob(n.data + "/shards/*/*/*")
		return len(files), err
	}},
}

func statusField(name string) func(*node, string) (int, error) {
	pattern := regexp.MustCompile(name + `:\s*(\d+)`)
	return func(_ *node, process string) (int, error) {
		status, _ := os.ReadFile(process + "/status")
		if found := pattern.FindSubmatch(status); found != nil {
			return strconv.Atoi(string(found[1]))
		}
		return 0, fmt.Errorf("%s has ended", process)
	}
}

// usage is each gauge's readings.
type usage map[string][]int

func (c *cluster) watch(n *node, interval time.Duration) (stop func() usage) {
	process, stopping, result := fmt.Sprintf("/proc/%d", n.server.Process.Pid), make(chan bool), make(chan usage)
	go func() {
		readings, ticks := usage{}, time.Tick(interval)
		for {
			for _, gauge := range gauges {
				value, err := gauge.read(n, process)
				if err != nil {
					c.t.Errorf("cannot watch %s: %v", n.name, err)
					ticks = nil
				}
				readings[gauge.name] = append(readings[gauge.name], value)
			}
			select {
			case <-ticks:
			case <-stopping:
				result <- readings
				return
			}
		}
	}()
	return func() usage {
		close(stopping)
		return <-result
	}
}

// grown names the gauges whose median in the last sixth of the time is well above that in the second. In the
// first, caches are filling.
func (u usage) grown(t *testing.T) (names []string) {
	for _, gauge := range gauges {
		readings, medians := u[gauge.name], [6]int{}
		for part := range medians {
			from := len(readings) * part / len(medians)
			to := max(from+1, len(readings)*(part+1)/len(medians))
			medians[part] = slices.Sorted(slices.Values(readings[from:to]))[(to-from)/2]
		}
		t.Logf("%s: medians %v, peak %d", gauge.name, medians, slices.Max(readings))
		if early, late := medians[1], medians[5]; late > early+early/10+gauge.slack {
			names = append(names, gauge.name)
		}
	}
	return names
}
